format: 1
op: rms_norm
summary: >
  y = x / sqrt(mean(x²) + epsilon) · scale, over the last axis: ONNX's RMSNormalization. ONNX rounds to the input's
  type before it scales, and most kernels round only at the end. Both conform.
reference: opgauge_numpy.norm:rms_norm
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x:     {dtype: T, shape: [..., n]}
  scale: {dtype: T, shape: [n], also: float32}
attributes:
  epsilon: {type: float, default: 1e-5, vary: [0, 1e-3, 0.5]}
outputs:
  y: {dtype: T, shape: [..., n], tolerance: {ulp: 0.5, slack: 1}}

defaults: {batch: 5, n: 37}
cases:
  tails: {along: [n, batch], turns: T}
  thresholds: {along: [n, batch], into: x, batch: 2, n: 2, turns: T}
  empty: {along: batch}
  ranks: {turns: T}
  hard_data: {into: x, n: [5, 300], turns: n}
  one_nan: {turns: T}
  each_parameter: {x: {normal: {std: 0.01}}}
  exact_scale:
    why: A scale that is a power of two leaves one rounding, so its direction shows.
    scale: {values: {of: [1, -2, 0.5]}}
  large:
    why: Threads and blocked paths start only when both sizes are large.
    batch: 131
    n: 1031
    turns: T
  many_rows:
    why: A GPU's workgroups take a second row only when rows are many, and a missing barrier shows only then.
    batch: 4201
    n: 67
    T: float32
  long:
    why: The bound grows with n, and would hide a narrow accumulator.
    batch: 16
    n: 4099
    gates: {y: {min_snr_bits: {float32: 19.5, float16: 11.5, bfloat16: 8.5}}}
  extreme: {use: extreme_data, into: x, suite: extreme}

benchmarks:
  large: {x: [4096, 1024]}
  small: {x: [64, 771], T: float32}
