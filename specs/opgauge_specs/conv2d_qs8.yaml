format: 1
op: conv2d_qs8
summary: >
  TFLite's int8 convolution, with the channels last. Each sum is bias + Σ (x − input_zero_point)·w, in which padding counts
  as 0. It is scaled by its channel's multiplier·2^(shift − 31), moved by output_zero_point, and clamped to the limits.
  `single` rounds that product once, with a half up. `double` rounds sum·2^max(shift, 0)·multiplier / 2^31 that way, and
  then rounds the right shift with a half away from 0. Multipliers lie from 2^30 to just below 2^31, and weights from −127
  to 127. The geometry is that of `conv2d`. The result is exact, except that the level `fast` admits a scale in float32.
reference: opgauge_numpy.convolution:conv2d_qs8
replaceable: true

attributes:
  stride:            {type: int, length: 2, default: [1, 1], vary: [[2, 2], [2, 1], [1, 3]]}
  padding:           {type: int, length: 4, default: [0, 0, 0, 0], vary: [[1, 1, 1, 1], [2, 0, 2, 0], [0, 0, 1, 1]]}
  dilation:          {type: int, length: 2, default: [1, 1], vary: [[2, 2], [2, 1], [1, 3]]}
  groups:            {type: int, default: 1}
  input_zero_point:  {type: int, default: 0, vary: [-128, 0, 127]}
  output_zero_point: {type: int, default: 0, vary: [-128, 0, 127]}
  output_min:        {type: int, default: -128, vary: [-20, 5]}
  output_max:        {type: int, default: 127, vary: [-3, 40]}
  rounding:          {type: str, values: [double, single], default: double}
sizes:
  b: {max: 3}
  c: {multiple_of: groups}
  o: {multiple_of: groups}
  kh: {min: 1, max: 7}
  kw: {min: 1, max: 7}
  rows: {min: "(kh - 1) * dilation[0] + 1 - padding[0] - padding[2]", max: 48}
  columns: {min: "(kw - 1) * dilation[1] + 1 - padding[1] - padding[3]", max: 160}
  per_group: {value: c // groups}
  out_rows: {value: "(rows + padding[0] + padding[2] - (kh - 1) * dilation[0] - 1) // stride[0] + 1"}
  out_columns: {value: "(columns + padding[1] + padding[3] - (kw - 1) * dilation[1] - 1) // stride[1] + 1"}
inputs:
  x:          {dtype: int8, shape: [b, rows, columns, c]}
  w:          {dtype: int8, shape: [o, kh, kw, per_group]}
  bias:       {dtype: int32, shape: [o], optional: true}
  multiplier: {dtype: int32, shape: [o]}
  shift:      {dtype: int32, shape: [o]}
outputs:
  y: {dtype: int8, shape: [b, out_rows, out_columns, o], tolerance: interval}
refusals:
  geometry:
    invalid: min(min(stride), min(dilation), groups) < 1 or min(padding) < 0
    why: Strides, dilations and groups are at least 1, and padding is at least 0.
  codes:
    invalid: >
      min(input_zero_point, output_zero_point, output_min) < -128 or max(input_zero_point, output_zero_point, output_max) > 127
      or output_min > output_max
    why: Zero points and limits lie in −128..127, and the limits are in order.
generator: {function: opgauge_numpy.convolution:requantization, makes: [bias, multiplier, shift], can_cut: [o]}

defaults:
  {b: 2, c: 3, o: 5, rows: 7, columns: 9, kh: 3, kw: 3, w: {integers: {low: -127, high: 127}},
   input_zero_point: -11, output_zero_point: 7}
cases:
  tails: {along: [c, o], b: 1, rows: 4, columns: 5, padding: [1, 1, 1, 1]}
  image_tails: {use: tails, along: columns, b: 1, rows: 5, padding: [1, 1, 1, 1], stride: [[1, 1], [2, 2]], turns: [stride, rounding]}
  thresholds: {along: [c, o], b: 1, c: 2, o: 2, rows: 2, columns: 3, kh: 1, kw: 1, turns: rounding}
  empty: {along: b}
  each_parameter: {kw: 2, padding: [1, 0, 0, 1]}
  together:
    why: Each axis has its own stride, dilation and padding, which may be wider than the window or leave a remainder.
    rows: 12
    columns: 17
    each:
      - {stride: [2, 3], dilation: [3, 2], padding: [1, 4, 2, 0], kh: 2}
      - {stride: [3, 1], dilation: [1, 2], padding: [4, 0, 5, 3], kw: 4}
      - {padding: [3, 3, 3, 3], kh: 7, kw: 7, rows: 2, columns: 3}
  paths:
    why: Windows of 1 × 1, images of one row, groups and depthwise layers have kernels of their own.
    each:
      - {kh: 1, kw: 1, c: [16, 67], o: 32, stride: [[1, 1], [2, 2]]}
      - {kh: 1, kw: 1, c: 16, padding: [1, 0, 0, 2]}
      - {rows: 1, kh: 1, kw: 5, c: 8, columns: 32, padding: [0, 2, 0, 2]}
      - {groups: 2, c: 8, o: 6, padding: [1, 1, 1, 1]}
      - {groups: 16, c: 16, o: [16, 32], padding: [1, 1, 1, 1], stride: [[1, 1], [2, 2]]}
      - {c: 32, o: 32, rows: 14, columns: 14, padding: [1, 1, 1, 1]}
      - {groups: 66003, c: 66003, o: 66003, b: 1, rows: 1, columns: 2, kh: 1, kw: 2}
  paths_with_geometry:
    why: Each of those kernels must handle a dilation, uneven strides and padding and the limits, or decline them.
    rows: 8
    columns: 10
    stride: [1, 2]
    dilation: [[1, 1], [2, 1], [1, 2]]
    padding: [0, 1, 2, 3]
    input_zero_point: -128
    output_min: -20
    output_max: 40
    each:
      - {c: 16, o: 16}
      - {groups: 16, c: 16, o: [16, 32]}
      - {groups: 8, c: 8, o: 8, kh: 5, kw: 5, rows: 9, bias: absent}
      - {groups: 2, c: 32, o: 16, kh: 1, kw: 1, padding: [0, 0, 0, 0]}
      - {c: 8, rows: 1, kh: 1, kw: 5, padding: [0, 1, 0, 3]}
    turns: rounding
  last_steps:
    why: Each of those kernels has its own copy of the last steps, with the left shift that small sums take, and the limits.
    input_zero_point: 1
    output_min: -60
    output_max: 70
    w: {integers: {low: -2, high: 2}}
    x: {integers: {low: -4, high: 4}}
    each:
      - {kh: 1, kw: 1, c: 16, o: 16, stride: [[1, 1], [2, 2]]}
      - {rows: 1, kh: 1, kw: 5, c: 8, columns: 32, padding: [0, 2, 0, 2]}
      - {groups: 16, c: 16, o: [16, 32], padding: [1, 1, 1, 1]}
      - {groups: 8, c: 8, o: 8, kh: 5, kw: 5, padding: [2, 2, 2, 2]}
  ties:
    why: Small sums take short shifts or left ones, so that halves are common, and the two roundings differ.
    o: [5, 32]
    input_zero_point: 1
    w: {integers: {low: -2, high: 2}}
    x: {integers: {low: -4, high: [4, 60]}}
    generator: {multipliers: [any, half, largest]}
  fine_steps:
    why: A scale in float32 moves few results, so it takes many that lie close to a half.
    b: 1
    c: 16
    o: 64
    rows: 48
    columns: 96
    kh: 1
    kw: 1
  large_sums:
    why: Sums pass 2^24, beyond which float32 skips whole numbers, and the bias takes nearly all of them back.
    b: 1
    c: 512
    o: 32
    x: {integers: {low: 124, high: 127}}
    w: {integers: {low: 100, high: 127}}
    input_zero_point: -128
    generator: {centred: 1}
  extremes:
    why: Two products at the ends of the range overflow 16 bits, and results far outside the limits must not wrap around.
    c: 64
    input_zero_point: [-128, 127]
    each:
      - {x: extremes, w: {values: {of: [127, 127, -127, -127, 127]}}}
      - {generator: {spread: 1e5}}
  mixed_paths:
    why: A fast kernel is chosen by several of these at once, so the values that models use take turns with each other.
    each:
      - {kh: 1, kw: 1}
      - {kh: 3, kw: 3}
      - {kh: 5, kw: 5}
      - {kh: 1, kw: 3}
      - {kh: 3, kw: 1}
      - {kh: 2, kw: 2}
    stride: [[1, 1], [2, 2], [1, 2]]
    groups: [1, 4, 16]
    c: [16, 64]
    o: [16, 32, 64]
    b: [1, 2]
    rows: [9, 14]
    columns: [9, 16, 19]
    padding: [[0, 0, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1], [2, 2, 2, 2], [0, 0, 1, 1], [0, 1, 0, 1]]
    dilation: [[1, 1], [1, 1], [1, 1], [2, 2], [1, 2]]
    bias: [codes, absent]
    turns: [o, b, rows, columns, padding, dilation, bias]

automatic: {max_work: 2**22}

flops: 2 * b * o * out_rows * out_columns * per_group * kh * kw
# As for conv2d, since Winograd's method can be exact in integers.
least_flops: >
  2 * b * o * per_group * min(out_rows, rows) * min(out_columns, columns)
  * min(rows, kh, (kh + 5) / 6 + kh * (stride[0] > 1)) * min(columns, kw, (kw + 5) / 6 + kw * (stride[1] > 1))
least_read: {x: 1 / product(stride)}  # A stride can step over pixels.
benchmarks:
  three_by_three: {x: [1, 32, 32, 64], o: 64, padding: [1, 1, 1, 1], rounding: double}
  pointwise: {x: [1, 25, 5, 64], o: 64, kh: 1, kw: 1, rounding: double}
