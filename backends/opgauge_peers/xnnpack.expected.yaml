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
