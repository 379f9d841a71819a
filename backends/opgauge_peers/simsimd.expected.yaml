# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: With AVX-512, Jensen-Shannon divides to 14 bits, and the error outweighs the distance of nearly equal vectors.
    cases: pairwise_distance/hard_data/data:offset/metric:jensen_shannon/float32
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 1000}
    sometimes: true
  - reason: >
      Jensen-Shannon's logarithm is three terms of a series, and with AVX-512, float32 drops each component where
      either vector is 0. It also adds an epsilon to each quotient, and loses NaN.
    cases:
      - pairwise_distance/*/metric:jensen_shannon/float32
      - pairwise_distance/*/metric:jensen_shannon/bfloat16
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 1.001}
    sometimes: true  # A few small cases pass.
  - reason: In float16, Jensen-Shannon has a rough logarithm, adds an epsilon to each quotient, and loses NaN.
    cases: pairwise_distance/*/metric:jensen_shannon/float16
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 0.01}
    sometimes: true  # Its errors are close to the bound.
  - reason: A difference of bfloat16 values is truncated, where it should be rounded, so l2 is too small on average.
    cases: pairwise_distance/*/metric:l2/bfloat16
    kinds: [inexact]
    ceiling: {bound_used: 1, relative_l2: 0.01}
    sometimes: true  # only with AVX-512's bfloat16 products, and enough distances to show it
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/bfloat16
    kinds: [wrong]
