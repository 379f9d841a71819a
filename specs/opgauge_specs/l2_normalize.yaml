format: 1
op: l2_normalize
summary: >
  y = x / sqrt(epsilon + Σ x²) along `axis`, which may be negative. Epsilon is inside the root, not a floor on
  the norm. After Paddle-Lite's `backends/arm/math/norm.cc`.
reference: opgauge_numpy.norm:l2_normalize

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x: {dtype: T, shape: [...dims]}
attributes:
  axis:    {type: int, vary: [0, -1]}
  epsilon: {type: float, default: 1e-10, vary: [0, 1e-3, 0.5]}
outputs:
  y: {dtype: T, shape: [...dims], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  axis: {invalid: not -rank(dims) <= axis < rank(dims), why: The axis must be one of the input's.}

# Axis 1 is the last of two dimensions, or the middle of three.
defaults: {outer: 3, n: 37, inner: 5, dims: [[outer, n]], axis: 1}
cases:
  tails: {along: [n, outer]}
  middle_tails: {use: tails, along: [n, inner], dims: [[outer, n, inner]]}
  thresholds: {along: [n, outer], outer: 2, n: 3}
  middle_thresholds: {use: thresholds, along: [n, inner], outer: 1, n: 3, inner: 2, dims: [[outer, n, inner]]}
  empty: {along: outer, dims: [[outer, n], [outer, n, inner]]}
  hard_data: {n: [5, 1100], dims: [[outer, n], [outer, n, inner]]}
  one_nan: {dims: [[outer, n], [outer, n, inner]]}
  each_parameter: {dims: [[outer, n], [outer, n, inner]], x: {normal: {std: 0.01}}}
  axes:
    why: Every axis from both ends, also where equal sizes would hide a mix-up.
    dims: [[2, 5, 4, 3], [4, 4, 4, 4]]
    axis: [-4, -3, -2, -1, 0, 1, 2, 3]
  vector: {dims: [[n]], axis: [0, -1]}
  small_norms:
    why: Near sqrt(epsilon), a floor on the norm differs most from epsilon inside the root.
    x: {normal: {std: 2e-6}}
    dims: [[outer, n], [outer, n, inner]]
  large:
    why: Threads and blocked paths start only when every size is large.
    dims: [[outer, n, inner]]
    each: [{outer: 131, n: 1031, inner: 1}, {outer: 4, n: 256, inner: 49}, {outer: 67, n: 9, inner: 131}]
  many_rows:
    why: A GPU's workgroups take a second row only when rows are many, and a missing barrier shows only then.
    outer: 4201
    n: 67
    T: float32
  long:
    why: The bound grows with n, and would hide a narrow accumulator.
    n: 4099
    each: [{outer: 64}, {outer: 2, inner: 32, dims: [[outer, n, inner]]}]
    gates: {y: {min_snr_bits: {float32: 20.5, float16: 12, bfloat16: 9}}}
  extreme: {use: extreme_data, suite: extreme, epsilon: [0, 1e-10]}

benchmarks:
  middle_axis: {x: [32, 256, 196]}
  last_axis: {x: [4096, 512]}
