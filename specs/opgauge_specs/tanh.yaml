format: 1
op: tanh
summary: >
  y = (e^x − e^−x) / (e^x + e^−x): ONNX's Tanh. The limit is TOSA's for float32, a relative 4·(3 + 2|x|)·2^−23 or an
  absolute 2^−24, whichever is larger. It stops growing at |x| = 10.
reference: opgauge_numpy.activations:tanh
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

unaudited:
  tiny_is_zero: TOSA allows an absolute error of 2^−24.

benchmarks:
  large: {x: [1024, 4096]}
  small: {x: [64, 771], T: float32}
