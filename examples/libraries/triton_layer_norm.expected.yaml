format: 1
failures:
  - reason: Triton's interpreter truncates float32 to bfloat16, where Triton's language rounds to nearest.
    cases: layer_norm/*/bfloat16
    kinds: [inexact]
    ceiling: {bound_used: 2.001}  # a whole ulp, where half of one is allowed
    sometimes: true  # a short output may happen to round down anyway, and compiled code is right
