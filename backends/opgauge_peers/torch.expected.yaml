format: 1
failures:
  - reason: Past 25 rows, cdist expands l2 into a matrix product, which cancels.
    cases: ["pairwise_distance/*/metric:l2/*", "knn/*/metric:l2/*"]
    kinds: [wrong, inexact, state]
    sometimes: true
  - reason: The scalar tail of the quantized leaky ReLU adds the zero point before it rounds, so ties go the other way.
    cases: leaky_relu_qu8/halves/*output_zero_point:77/*
    kinds: [inexact]
    sometimes: true
  - reason: var_mean uses Welford's update, which turns an infinite mean into NaN.
    cases: layer_norm/extreme/data:one_infinity/*
    kinds: [wrong]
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
  - reason: GELU computes 1 + erf, which cancels for negative inputs.
    cases: gelu/*approximate:none/*
    kinds: [wrong, inexact]
    sometimes: true
  - reason: Along the last axis, log_softmax rounds its sum to the 16-bit type before it takes the logarithm.
    cases: log_softmax/*float16
    kinds: [inexact]
    sometimes: true
  - reason: Along any axis but the last, softmax rounds each term to the 16-bit type before it divides.
    cases: ["softmax/middle_*float16", "softmax/*inner*float16", "softmax/axes/*float16"]
    kinds: [inexact]
    sometimes: true
