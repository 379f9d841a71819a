format: 1
failures:
  - reason: nn.standardize computes the variance in one pass, which cancels when the mean dwarfs the spread.
    cases: layer_norm/*
    kinds: [wrong, inexact]
    sometimes: true
  - reason: scipy.special.rel_entr turns a NaN into infinity.
    cases: pairwise_distance/one_nan/*/metric:jensen_shannon/*
    kinds: [wrong]
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/*
      - rms_norm/extreme/data:overflowing/*
      - l2_normalize/extreme/epsilon:0/data:underflowing/*
    kinds: [wrong]
    sometimes: true
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases: ["pairwise_distance/extreme/data:overflowing/metric:inner_product/*", "matmul/extreme/data:overflowing/*"]
    kinds: [wrong]
    sometimes: true
