format: 1
op: add_rms_norm
summary: >
  total = x + residual, and y = rms_norm(total, scale), in one kernel. Some kernels normalize the total as they have
  rounded it to its type, and others before that. Both conform, as do both roundings of `rms_norm`.
reference: opgauge_numpy.norm:add_rms_norm
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x:        {dtype: T, shape: [..., n]}
  residual: {dtype: T, shape: [..., n]}
  scale:    {dtype: T, shape: [n], also: float32}
attributes:
  epsilon: {type: float, default: 1e-5, vary: [0, 1e-3, 0.5]}
outputs:
  y:     {dtype: T, shape: [..., n], tolerance: {ulp: 0.5, slack: 1}}
  total: {dtype: T, shape: [..., n], tolerance: {ulp: 0.5}}

defaults: {batch: 5, n: 37}
cases:
  tails: {along: [n, batch]}
  thresholds: {along: [n, batch], into: residual, batch: 2, n: 2}
  empty: {along: batch}
  ranks:
  hard_data: {into: [x, residual], n: [5, 300], turns: n}
  one_nan:
  each_parameter: {x: {normal: {std: 0.01}}, residual: {normal: {std: 0.01}}}
  epsilon_in_models:
    why: The kernels for a model's width must use the given epsilon too, which shows only on small values.
    batch: 2
    n: [1024, 4096]
    epsilon: 1e-3
    x: {normal: {std: 0.01}}
    residual: {normal: {std: 0.01}}
  cancelling:
    why: The squares must be those of the total, which can be far smaller than its parts.
    n: 300
    residual: {near: {input: x, times: -1, noise: 0.03}}
  exact_total:
    why: With no residual and a scale that is a power of two, one rounding is left, so its direction shows.
    residual: {values: {of: [0]}}
    scale: {values: {of: [1, -2, 0.5]}}
  many_rows:
    why: A GPU's workgroups take a second row only when rows are many, and a missing barrier shows only then.
    batch: 4201
    n: 67
    T: float32
  long:
    why: The bound grows with n, and would hide a narrow accumulator.
    batch: 16
    n: 4099
    gates: {y: {min_snr_bits: {float32: 19.5, float16: 11, bfloat16: 8}}}
  extreme: {use: extreme_data, into: x, suite: extreme}

benchmarks:
  prefill: {x: [512, 4096]}
  decode: {x: [1, 4096]}
