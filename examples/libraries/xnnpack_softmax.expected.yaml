format: 1
failures:
  - reason: The last step clamps each result to ±∞ with max and min, which turn NaN into −∞.
    cases: ["softmax/one_nan/*/float32", "softmax/masked/*/x.fill:-inf/float32"]
    kinds: [wrong]
