format: 1
op: silu
summary: >
  y = x·sigmoid(x): ONNX's Swish with alpha = 1. The limit is that of `sigmoid`, and one product. At −∞, both the
  limit 0 and the formula's NaN conform.
reference: opgauge_numpy.activations:silu
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x: {dtype: T, shape: [...dims]}
outputs:
  y: {dtype: T, shape: [...dims], tolerance: {ulp: 0.5, slack: 1}}

defaults: {dims: 131}
cases:
  tails: {along: dims, turns: T}
  thresholds: {along: dims, turns: T}
  empty: {along: dims}
  ranks: {turns: T}
  hard_data: {turns: T}
  one_nan: {turns: T}
  whole_range: {along: dims}
  large:
    why: Threads start only on large inputs.
    dims: [[3, 23339]]
    T: float32

benchmarks:
  large: {x: [1024, 4096]}
  small: {x: [64, 771], T: float32}
