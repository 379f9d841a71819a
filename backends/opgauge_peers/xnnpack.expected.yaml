format: 1
failures:
  - reason: Leaky ReLU multiplies in fixed point with 8 fractional bits, so many codes aren't the nearest.
    cases: leaky_relu_qu8/*
    kinds: [inexact]
    sometimes: true
  - reason: XNNPACK's fixed-point multipliers have a narrower range, and outside it LiteRT doesn't use XNNPACK.
    cases: ["leaky_relu_qu8/tables/*", "leaky_relu_qu8/ratios/*", "leaky_relu_qu8/each_parameter/*"]
    kinds: [refusal]
    sometimes: true
  - reason: exp turns NaN into 0, and overflows too early.
    cases: ["exp/one_nan/*", "exp/whole_range/*", "exp/ends/*"]
    kinds: [wrong]
    sometimes: true
  - reason: With AVX-512, sigmoid gives NaN for most finite inputs beyond ±6e26.
    cases: sigmoid/whole_range/*
    kinds: [wrong]
    sometimes: true
  - reason: GELU computes 1 + erf, which cancels for negative inputs.
    cases: gelu/*approximate:none/*
    kinds: [wrong, inexact]
    sometimes: true
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases: matmul/extreme/data:overflowing/*
    kinds: [wrong]
    sometimes: true
