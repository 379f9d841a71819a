format: 1
op: compensated_sum
summary: >
  The sum over the last axis, as accurate as summing in twice the precision and rounding once:
  |error| ≤ u·|total| + (n·u)²·Σ|x|, with the u of the input's type. That is Ogita, Rump and Oishi's Sum2, in any
  order; Kahan summation doesn't meet it. After gemma.cpp's `compression/distortion.h`.
reference: opgauge_numpy.sums:compensated_sum

dtypes: {T: [float32, float64]}
inputs:
  x: {dtype: T, shape: [..., n]}
outputs:
  total: {dtype: T, shape: [...], tolerance: {slack: 1}}

defaults: {batch: 5, n: 37, x: cancelling}
cases:
  tails: {along: n}
  row_tails: {use: tails, along: batch, n: 7}
  thresholds: {along: [n, batch], batch: 1, n: 3, x: {cancelling: {bits: 6}}}
  empty: {along: batch}
  ranks:
  hard_data: {n: [5, 67, 1100]}
  one_nan:
  kahan:
    why: Kahan's correction is lost when a term outweighs the running sum.
    n: [4, 5, 64, 131]
    x: [{values: {of: [1, 1e8, 1, -1e8]}}, {values: {of: [1e17, 1, -1e17]}}]
  ill_conditioned:
    why: The correction must keep its own low bits when nearly everything cancels.
    n: [7, 37, 300]
    x: {cancelling: {bits: [22, 48]}}
  constant:
    why: On long rows the bound bites only where every rounding leans one way.
    n: [300, 4099, 20011]
    x: constant
  long:
    why: The bound grows with n², and would hide lanes that are merged without their error terms.
    batch: 256
    n: [4099]
    gates: {total: {min_snr_bits: {float32: 22, float64: 50}}}
  extreme: {use: extreme_data, suite: extreme}

benchmarks:
  one_row: {x: [4194304]}
  rows: {x: [4096, 1024], T: float32}
