format: 1
op: exp
summary: >
  y = e^x: ONNX's Exp. The limit is that of TOSA and WebGPU for float32, a relative (3 + 2|x|)·2^−23.
reference: opgauge_numpy.activations:exp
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
  ends:
    why: A scale of 2^n that is built from bits overflows or vanishes too early.
    dims: 1024
    T: [float32]
    x: [{uniform: {low: 88, high: 89}}, {uniform: {low: -89, high: -86}}]

unaudited:
  tiny_is_zero: Below 1e-9, e^x rounds to e^0.

benchmarks:
  large: {x: [1024, 4096]}
  small: {x: [64, 771], T: float32}
