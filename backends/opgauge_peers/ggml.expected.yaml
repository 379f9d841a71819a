# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: Rounding the activations to 8 bits turns a NaN into a number.
    cases: quantized_matmul/one_nan/*
    kinds: [wrong]
    ceiling: {relative_l2: 0.03, wrong_share: 0.34}
    sometimes: true  # not where the NaN becomes its block's scale, which depends on its place in a vector
  - reason: The exponent of an mxfp4 block wraps around when the block's values are all below 2^−125.
    cases: quantize_blocks/magnitudes/x.std:1e-38/format:mxfp4/float32
    kinds: [wrong]
  - reason: With 64 queries or more and no mask, the cap brings back the keys that pad the last tile.
    cases:
      - attention/together/*/m:64/n:67/causal:none/*
      - attention/mixed_paths/*/m:64/n:131/causal:none/*/mask:absent/*
      - attention/mixed_paths/*/m:128/n:131/causal:none/*/mask:absent/*
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 0.5}
    sometimes: true  # A cap of 50 hides it, and the seed picks the cap of a further call.
  - reason: l2_norm takes its epsilon in place of a norm that is NaN.
    cases: l2_normalize/one_nan/*/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6, wrong_share: 0.34}
  - reason: Each square is rounded to float32, so it overflows or vanishes.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - l2_normalize/extreme/*/data:underflowing/float32
      - l2_normalize/extreme/*/data:subnormal/float32
      - rms_norm/extreme/data:overflowing/float32
      - add_rms_norm/extreme/data:overflowing/float32
      - layer_norm/extreme/data:overflowing/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/bfloat16
      - matmul/extreme/data:overflowing/float32
      - matmul/extreme/data:overflowing/bfloat16
    kinds: [wrong]
