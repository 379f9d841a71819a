format: 1
op: layer_norm
summary: >
  y = (x − mean) / sqrt(variance + epsilon) · scale + bias, over the last axis. `scale` and `bias` are each
  optional on their own. The variance divides by n, and has no epsilon in it. After Paddle-Lite's
  `backends/arm/math/norm.cc`, without its one-pass variance.
reference: opgauge_numpy.norm:layer_norm

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  x:     {dtype: T, shape: [..., n]}
  scale: {dtype: T, shape: [n], optional: true, also: float32}
  bias:  {dtype: T, shape: [n], optional: true, also: float32}
attributes:
  epsilon: {type: float, default: 1e-5, vary: [0, 1e-3, 0.5]}
outputs:
  y:        {dtype: T,       shape: [..., n], tolerance: {ulp: 0.5, slack: 1}}
  mean:     {dtype: float32, shape: [...],    tolerance: {ulp: 0.5, slack: 1}}
  variance: {dtype: float32, shape: [...],    tolerance: {ulp: 0.5, slack: 1}}

defaults: {batch: 5, n: 37}
cases:
  tails: {along: n}
  row_tails: {use: tails, along: batch, n: 19}
  thresholds: {along: [n, batch], batch: 2, n: 3}
  empty: {along: batch}
  ranks:
  hard_data: {n: [5, 67, 1100]}
  one_nan: {into: [x, scale, bias]}
  each_parameter: {n: [3, 37, 1100], x: {normal: {std: 0.1}}}
  offset:
    why: One-pass variance cancels when the mean dwarfs the spread.
    n: [19, 256, 768, 4099]
    x: {normal: {mean: [1e2, 1e4]}}
  narrow_offset:
    why: Where a level admits a 16-bit mean, only a spread of about one step shows a one-pass variance.
    n: 64
    T: float16
    x: {normal: {mean: 500, std: 0.1}}
  large:
    why: Threads and blocked paths start only when both sizes are large.
    x: {normal: {mean: 100}}
    each: [{batch: 131, n: 1031}]
  long:
    why: The bound grows with n, and would hide a narrow accumulator.
    batch: 256
    n: [4099]
    x: {normal: {mean: 1}}
    gates:
      y: {min_snr_bits: {float32: 19, float16: 12, bfloat16: 9}}
      mean: {min_snr_bits: 19.5}
      variance: {min_snr_bits: 19.5}
  long_offset:
    why: On long rows the bound is too wide to see one-pass variance, but the statistics do.
    batch: 256
    n: 4099
    T: float32
    x: {normal: {mean: 100}}
    gates: {variance: {min_snr_bits: 15}}
  extreme: {use: extreme_data, suite: extreme}

benchmarks:
  large: {x: [4096, 1024]}
  small: {x: [64, 771], T: float32}
