# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: GELU turns +∞ into NaN, and overflows from 2^127 on.
    cases:
      - gelu/whole_range/*/approximate:none/float32
      - gelu/whole_range/*/approximate:none/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 0.004, wrong_share: 0.25}
    sometimes: true  # only with AVX-512
  - reason: GELU overflows from 2^127 on, which is one input in 512.
    cases:
      - gelu/sweep/approximate:none/float32
      - gelu/sweep/approximate:none/bfloat16
    kinds: [wrong]
    ceiling: {wrong_share: 0.002}
    sometimes: true  # only with AVX-512
  - reason: var_mean uses Welford's update, which turns an infinite mean into NaN.
    cases: layer_norm/extreme/data:one_infinity/*
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6, wrong_share: 0.2}
    sometimes: true  # not if the seed puts the infinity last
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - l2_normalize/extreme/*/data:overflowing/bfloat16
      - l2_normalize/extreme/epsilon:0/data:underflowing/float32
      - l2_normalize/extreme/epsilon:0/data:underflowing/bfloat16
      - l2_normalize/extreme/epsilon:0/data:subnormal/float32
      - l2_normalize/extreme/epsilon:0/data:subnormal/bfloat16
      - rms_norm/extreme/data:overflowing/float32
      - rms_norm/extreme/data:overflowing/bfloat16
      - add_rms_norm/extreme/data:overflowing/float32
      - add_rms_norm/extreme/data:overflowing/bfloat16
      - layer_norm/extreme/data:overflowing/float32
      - layer_norm/extreme/data:overflowing/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
  - reason: Squares vanish where a case's further call has an epsilon of 0.
    cases:
      - l2_normalize/extreme/epsilon:1e-10/data:underflowing/float32
      - l2_normalize/extreme/epsilon:1e-10/data:underflowing/bfloat16
      - l2_normalize/extreme/epsilon:1e-10/data:subnormal/float32
      - l2_normalize/extreme/epsilon:1e-10/data:subnormal/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
    sometimes: true  # the seed picks that epsilon
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/bfloat16
      - matmul/extreme/data:overflowing/float32
      - matmul/extreme/data:overflowing/bfloat16
    kinds: [wrong]
  - reason: A convolution in bfloat16 spreads a NaN or an infinity to an output whose window ends just before it.
    cases:
      - conv2d/one_nan/*/bfloat16
      - conv2d/extreme/data:one_infinity/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 0.004, wrong_share: 0.1}
    sometimes: true  # only with AVX-512's bfloat16 products, and where the seed puts the value
