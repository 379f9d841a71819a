format: 1
failures:
  - reason: l2 is expanded into a matrix product, which cancels.
    cases: ["pairwise_distance/*/metric:l2/*", "knn/*/metric:l2/*"]
    kinds: [wrong, inexact, state]
    sometimes: true
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/*
      - rms_norm/extreme/data:overflowing/*
      - l2_normalize/extreme/epsilon:0/data:underflowing/*
      - l2_normalize/extreme/epsilon:0/data:subnormal/*
      - layer_norm/extreme/data:overflowing/*
    kinds: [wrong]
    sometimes: true
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases: ["pairwise_distance/extreme/data:overflowing/metric:inner_product/*", "matmul/extreme/data:overflowing/*"]
    kinds: [wrong]
    sometimes: true
