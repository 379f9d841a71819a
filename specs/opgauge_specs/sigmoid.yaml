format: 1
op: sigmoid
summary: >
  y = 1 / (1 + e^−x): ONNX's Sigmoid. The limit is TOSA's for float32, a relative 2·(1 + |x|)·2^−23. It stops growing
  at x = 18. The form (1 + tanh(x/2)) / 2 cancels for negative x, and doesn't conform.
reference: opgauge_numpy.activations:sigmoid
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
  tiny_is_zero: Below 1e-9, the result rounds to that of 0.

benchmarks:
  large: {x: [1024, 4096]}
  small: {x: [64, 771], T: float32}
