# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: normalize_L2 leaves a row as it is when its norm is NaN.
    cases: l2_normalize/one_nan/*
    kinds: [wrong]
    ceiling: {relative_l2: 0.004, wrong_share: 0.34}
  - reason: A vector at an infinite distance is never returned.
    cases:
      - knn/extreme/*/data:one_infinity/*
      - knn/extreme/metric:l2/data:overflowing/float32
      - knn/extreme/metric:l2/data:overflowing/bfloat16
    kinds: [wrong]
  - reason: Jensen-Shannon divides by a subnormal component, and the quotient overflows.
    cases:
      - pairwise_distance/extreme/data:one_subnormal/metric:jensen_shannon/float32
      - pairwise_distance/extreme/data:one_subnormal/metric:jensen_shannon/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6, wrong_share: 0.35}
    sometimes: true  # the seed must put a large enough component opposite it
  - reason: Expanded into a matrix product, an infinite l2 distance becomes ∞ − ∞, which is NaN.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:l2/float32
      - pairwise_distance/extreme/data:overflowing/metric:l2/bfloat16
      - pairwise_distance/extreme/data:one_infinity/metric:l2/*
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6}
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - l2_normalize/extreme/*/data:overflowing/bfloat16
      - l2_normalize/extreme/epsilon:0/data:underflowing/float32
      - l2_normalize/extreme/epsilon:0/data:underflowing/bfloat16
      - l2_normalize/extreme/epsilon:0/data:subnormal/float32
      - l2_normalize/extreme/epsilon:0/data:subnormal/bfloat16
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
    kinds: [wrong]
