format: 1
op: log_softmax
summary: >
  y = (x − max) − ln Σ e^(x − max) along `axis`: ONNX's LogSoftmax, from opset 13. A position that is −∞ gives −∞, and
  a row that is all −∞ gives NaN. The form x − (max + ln Σ) loses the logarithm beside a large maximum, and doesn't
  conform.
reference: opgauge_numpy.softmax:log_softmax
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x: {dtype: T, shape: [...dims]}
attributes:
  axis: {type: int, default: -1, vary: [0, -1]}
outputs:
  y: {dtype: T, shape: [...dims], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  axis: {invalid: not -rank(dims) <= axis < rank(dims), why: The axis must be one of the input's.}

# Axis 1 is the last of two dimensions, or the middle of three.
defaults: {outer: 5, n: 37, inner: 5, dims: [[outer, n]], axis: 1}
cases:
  tails: {along: [n, outer], turns: T}
  negative_tails:
    why: In a row that is all far below 0, a maximum that starts from 0 or reads padding makes every term vanish.
    use: tails
    along: n
    x: {normal: {mean: -200, std: 4}}
    turns: T
  middle_tails: {use: tails, along: [n, inner], outer: 2, dims: [[outer, n, inner]], turns: T}
  thresholds: {along: n, outer: 2, turns: T}
  empty: {along: outer, dims: [[outer, n], [outer, n, inner]], turns: T}
  hard_data: {each: [{n: 5}, {n: 300}, {dims: [[outer, n, inner]]}], turns: T}
  one_nan: {dims: [[outer, n], [outer, n, inner]], turns: T}
  axes:
    why: Every axis from both ends, also where equal sizes would hide a mix-up.
    dims: [[2, 5, 4, 3], [4, 4, 4, 4]]
    axis: [-4, -3, -2, -1, 0, 1, 2, 3]
    turns: [dims, T]
  vector: {dims: [[n]], axis: [0, -1], turns: T}
  masked:
    why: >
      Attention hides positions with −∞, −10,000 or the type's lowest number. A running maximum that is still −∞ makes
      NaN, and a row that is all hidden shows whether the maximum is taken off first.
    each: [{n: 3}, {n: 2500}, {dims: [[outer, n, inner]]}]
    x: {opgauge_numpy.softmax:masked: {axis: 1, fill: [-inf, -1e4, -1e39]}}
    turns: T
  rising:
    why: Each element is a new maximum, so an online kernel must rescale its sum every time.
    outer: 1
    n: [67, 4099]
    x: {ramp: {start: -20, stop: [20, 400]}}
    turns: T
  large:
    why: Threads, blocked paths and wide grids start only on large inputs.
    dims: [[outer, n, inner]]
    each:
      - {outer: 67, n: 1031, inner: 1}
      - {outer: 4, n: 256, inner: 49}
      - {outer: 66003, n: 2, inner: 1}
      - {outer: 1, n: 2, inner: 66003}
      - {outer: 1, n: 4099, inner: 2, T: [float32, float16, bfloat16]}
    turns: T
  long:
    why: The bound grows with n, and would hide a narrow sum or a rough exponential.
    n: 4099
    outer: 16
    gates: {y: {min_snr_bits: {float32: 21.5, float16: 12, bfloat16: 9}}}
  extreme: {use: extreme_data, suite: extreme}

unaudited:
  tiny_is_zero: Differences below 1e-9 change no term.

benchmarks:
  large: {x: [4096, 1024]}
  small: {x: [64, 771], T: float32}
  middle_axis: {x: [32, 256, 196], T: float32}
