format: 1
failures:
  - reason: pairwise_distances expands l2 into a matrix product, which cancels.
    cases: pairwise_distance/*/metric:l2/*
    kinds: [wrong, inexact, state]
    sometimes: true
  - reason: A large l2 search is expanded into a matrix product, which cancels.
    cases: ["knn/*large/metric:l2/*", "knn/*thresholds/*metric:l2/*", "knn/sorted/metric:l2/*", "knn/*_queries/*"]
    kinds: [wrong, inexact, state]
    sometimes: true
  - reason: normalize_L2 leaves a row as it is when its norm is NaN.
    cases: l2_normalize/one_nan/*
    kinds: [wrong]
  - reason: A vector at an infinite distance is never returned.
    cases: ["knn/extreme/*/data:one_infinity/*", "knn/extreme/metric:l2/data:overflowing/*"]
    kinds: [wrong]
    sometimes: true
  - reason: Jensen-Shannon divides by a subnormal component, and the quotient overflows.
    cases: pairwise_distance/extreme/data:one_subnormal/metric:jensen_shannon/*
    kinds: [wrong]
    sometimes: true
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/*
      - l2_normalize/extreme/epsilon:0/data:underflowing/*
      - l2_normalize/extreme/epsilon:0/data:subnormal/*
    kinds: [wrong]
    sometimes: true
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases: pairwise_distance/extreme/data:overflowing/metric:inner_product/*
    kinds: [wrong]
    sometimes: true
