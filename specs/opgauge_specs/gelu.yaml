format: 1
op: gelu
summary: >
  ONNX's Gelu. y = x·(1 + erf(x/√2)) / 2, or with `approximate: tanh`, x·(1 + tanh(√(2/π)·(x + 0.044715x³))) / 2.
  The first has a relative limit, 36·2^−24 and 4x²·2^−24 more below 0, so it needs erfc: 1 + erf cancels for negative x,
  and doesn't conform. The second inherits the absolute error that TOSA allows tanh. At −∞, both the limit 0 and the
  formula's NaN conform.
reference: opgauge_numpy.activations:gelu
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x: {dtype: T, shape: [...dims]}
attributes:
  approximate: {type: str, values: [none, tanh], default: none}
outputs:
  y: {dtype: T, shape: [...dims], tolerance: {ulp: 0.5, slack: 1}}

defaults: {dims: 131}
cases:
  tails: {along: dims, turns: [T, approximate]}
  thresholds: {along: dims, turns: [T, approximate]}
  empty: {along: dims}
  ranks: {turns: [T, approximate]}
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
