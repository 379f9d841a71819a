# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: Expanded into a matrix product, an infinite l2 distance becomes ∞ − ∞, which is NaN.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:l2/float32
      - pairwise_distance/extreme/data:overflowing/metric:l2/bfloat16
      - pairwise_distance/extreme/data:one_infinity/metric:l2/*
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6}
  - reason: The same NaN can be among the nearest neighbours.
    cases:
      - knn/extreme/metric:l2/data:overflowing/float32
      - knn/extreme/metric:l2/data:overflowing/bfloat16
      - knn/extreme/metric:l2/data:one_infinity/*
    kinds: [wrong]
    sometimes: true  # the seed decides whether k reaches it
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
