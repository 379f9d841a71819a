format: 1
op: two_sum
summary: >
  `sum` is a + b rounded, and sum + error equals a + b exactly, whichever operand is larger. After gemma.cpp's
  `compression/distortion.h`.
reference: opgauge_numpy.sums:two_sum

dtypes: {T: [float32, float64]}
inputs:
  a: {dtype: T, shape: [...]}
  b: {dtype: T, shape: [...]}
outputs:
  sum:   {dtype: T, shape: [...], tolerance: exact}
  error: {dtype: T, shape: [...], tolerance: exact}

defaults: {batch: 67, a: wide, b: wide}
cases:
  tails: {along: batch}
  thresholds: {along: batch}
  empty: {along: batch}
  ranks:
  hard_data: {batch: [[5, 67]]}
  one_nan:
  far_apart:
    why: The smaller operand is all error, on either side, and by more than float64 can span.
    batch: 300
    a: {wide: {bits: 60}}
    b: {wide: {bits: 60}}
  cancelling: {b: {near: {input: a, times: -1, noise: [0, 1e-6]}}}
  halves:
    why: Sums that lie exactly between two floats go to even.
    a: {values: {of: [2**24, 2**24 + 2, -2**24, 2**53, 2**53 + 2]}}
    b: {values: {of: [1, -1, 3, 0.5]}}
  extreme: {use: extreme_data, suite: extreme}

benchmarks:
  large: {a: [4194304]}
