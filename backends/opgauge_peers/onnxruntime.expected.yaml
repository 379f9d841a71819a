# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: Rounding the activations to 8 bits turns a NaN into a number.
    cases:
      - quantized_matmul/one_nan/*/format:q?_0/float32
      - quantized_matmul/one_nan/*/format:q?_0/float16
    kinds: [wrong]
    ceiling: {relative_l2: 0.03, wrong_share: 0.34}
    sometimes: true  # not where the NaN becomes its block's scale, which depends on its place in a vector
  - reason: In bfloat16, LayerNormalization turns an infinite mean into NaN.
    cases: layer_norm/extreme/data:one_infinity/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6, wrong_share: 0.2}
    sometimes: true  # not if the seed puts the infinity last
  - reason: Squares are summed in float32 without rescaling, so they overflow.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - rms_norm/extreme/data:overflowing/float32
      - add_rms_norm/extreme/data:overflowing/float32
      - add_rms_norm/extreme/data:overflowing/bfloat16
      - layer_norm/extreme/data:overflowing/float32
      - layer_norm/extreme/data:overflowing/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
  - reason: Expanded into a matrix product, an infinite l2 distance becomes ∞ − ∞, which is NaN.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:l2/float32
      - pairwise_distance/extreme/data:one_infinity/metric:l2/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6}
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - matmul/extreme/data:overflowing/float32
    kinds: [wrong]
