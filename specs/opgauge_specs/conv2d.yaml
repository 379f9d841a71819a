format: 1
op: conv2d
summary: >
  ONNX's Conv in two dimensions. `padding` is (top, left, bottom, right), and adds zeros. The channels are divided into
  `groups`, and each output channel sees only those of its own group. Sums are at least float32.
reference: opgauge_numpy.convolution:conv2d
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
attributes:
  stride:   {type: int, length: 2, default: [1, 1], vary: [[2, 2], [2, 1], [1, 3]]}
  padding:  {type: int, length: 4, default: [0, 0, 0, 0], vary: [[1, 1, 1, 1], [2, 0, 2, 0], [0, 0, 1, 1], [1, 0, 2, 3]]}
  dilation: {type: int, length: 2, default: [1, 1], vary: [[2, 2], [2, 1], [1, 3]]}
  groups:   {type: int, default: 1}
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
  x:    {dtype: T, shape: [b, c, rows, columns]}
  w:    {dtype: T, shape: [o, per_group, kh, kw]}
  bias: {dtype: T, shape: [o], optional: true}
outputs:
  y: {dtype: T, shape: [b, o, out_rows, out_columns], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  geometry:
    invalid: min(min(stride), min(dilation), groups) < 1 or min(padding) < 0
    why: Strides, dilations and groups are at least 1, and padding is at least 0.

defaults: {b: 2, c: 3, o: 5, rows: 7, columns: 9, kh: 3, kw: 3}
cases:
  tails: {along: [c, o], b: 1, rows: 4, columns: 5, padding: [1, 1, 1, 1]}
  image_tails: {use: tails, along: columns, b: 1, rows: 5, padding: [1, 1, 1, 1], stride: [[1, 1], [2, 2]], turns: stride}
  thresholds: {along: [c, o], into: [x, w], b: 1, c: 2, o: 2, rows: 1, columns: 2, kh: 1, kw: 1}
  empty: {along: b}
  hard_data: {c: [3, 40], padding: [1, 1, 1, 1], bias: absent, turns: c}  # A bias would hide tiny sums.
  one_nan: {into: x, stride: [[1, 1], [2, 2]], turns: stride}
  each_parameter: {kw: 2}
  together:
    why: Each axis has its own stride, dilation and padding, which may be wider than the window or leave a remainder.
    rows: 12
    columns: 17
    each:
      - {stride: [2, 3], dilation: [3, 2], padding: [1, 4, 2, 0], kh: 2}
      - {stride: [3, 1], dilation: [1, 2], padding: [4, 0, 5, 3], kw: 4}
      - {stride: [4, 4], kh: 2, kw: 2}
      - {padding: [3, 3, 3, 3], kh: 7, kw: 7, rows: 2, columns: 3}
      - {padding: [0, 3, 0, 3], kh: 1, kw: 7}
      - {padding: [3, 0, 3, 0], kh: 7, kw: 1}
    groups: [1, 3]
    o: 6
  groups:
    why: A group may have several inputs and several outputs, and more of either.
    padding: [1, 1, 1, 1]
    each: [{groups: 2, c: 4, o: 6}, {groups: 3, c: 15, o: 3}, {groups: 4, c: 64, o: 32}, {groups: 32, c: 128, o: 128, b: 1}]
    bias: [normal, absent]
  depthwise:
    why: One group for each channel has kernels of its own, for common windows and strides, and with a multiplier.
    each:
      - {groups: 3, c: 3, o: [3, 6]}
      - {groups: 16, c: 16, o: [16, 48]}
      - {groups: 67, c: 67, o: 67}
      - {groups: 32, c: 32, o: 32, kh: 5, kw: 5, padding: [2, 2, 2, 2]}
      - {groups: 8, c: 8, o: 8, rows: 28, columns: 67, padding: [1, 1, 1, 1]}
      - {groups: 8, c: 8, o: 8, dilation: [2, 1], padding: [0, 1, 2, 0], bias: absent}
    stride: [[1, 1], [2, 2]]
  pointwise:
    why: A window of 1 × 1 is a matrix product, but not with a stride, padding or groups.
    kh: 1
    kw: 1
    c: [16, 67]
    each: [{o: 32}, {stride: [2, 2]}, {stride: [1, 2]}, {padding: [1, 0, 0, 2]}, {bias: absent}, {groups: 4, c: [16, 64], o: 32}]
  fast_paths:
    why: A 3 × 3 window over whole vectors of channels has kernels of its own, which must handle any geometry or decline it.
    b: 1
    c: 32
    o: 32
    rows: 8
    columns: 10
    each:
      - {dilation: [[2, 2], [1, 2]], padding: [2, 2, 2, 2]}
      - {stride: [[2, 2], [2, 1]], padding: [0, 0, 1, 1]}
      - {padding: [2, 0, 1, 3], bias: absent}
      - {groups: 2, padding: [1, 1, 1, 1]}
  dense_windows:
    why: Over whole vectors of channels, each usual window and stride has a kernel, and so do tiles that an odd image cuts.
    c: 16
    o: 32
    each:
      - {kh: 1, kw: 1, stride: [2, 2], c: [32, 256]}
      - {kh: 2, kw: 2, stride: [2, 2]}
      - {stride: [2, 2], padding: [1, 1, 1, 1]}
      - {kh: 5, kw: 5, padding: [2, 2, 2, 2]}
      - {kh: 1, kw: 7, padding: [0, 3, 0, 3]}
      - {kh: 7, kw: 1, padding: [3, 0, 3, 0]}
      - {kh: 3, kw: 1, padding: [1, 0, 1, 0]}
      - {c: 64, o: 64, padding: [1, 1, 1, 1]}
  channel_windows:
    why: Depthwise kernels are written for each window and stride. At stride 2, TensorFlow's models pad the far side more.
    groups: 16
    c: 16
    o: 16
    rows: 14
    columns: 14
    each:
      - {stride: [2, 2], padding: [0, 0, 1, 1]}
      - {kh: 5, kw: 5, stride: [2, 2], padding: [1, 1, 2, 2]}
      - {kh: 7, kw: 7, stride: [2, 2], padding: [2, 2, 3, 3]}
      - {kh: 7, kw: 7, padding: [3, 3, 3, 3]}
      - {kh: 13, kw: 13, padding: [6, 6, 6, 6], b: 1}
      - {kh: 1, kw: 4, padding: [0, 3, 0, 0]}
  layers:
    why: The layers of real models, where kernels change their algorithm.
    b: 1
    each:
      - {c: 3, o: 16, rows: 56, columns: 56, kh: 7, kw: 7, stride: [2, 2], padding: [3, 3, 3, 3]}
      - {c: 64, o: 64, rows: 14, columns: 14, padding: [1, 1, 1, 1]}
      - {c: 3, o: 24, rows: 64, columns: 64, kh: 16, kw: 16, stride: [16, 16]}
      - {c: 16, o: 8, rows: 1, columns: 3000, kh: 1, padding: [0, 1, 0, 1]}
      - {c: 2, o: 2, rows: 259, columns: 259}
      - {b: 67}
  many_channels:
    why: A grid of GPU blocks ends at 65,535 along two of its axes.
    b: 1
    rows: 2
    columns: 2
    kh: 2
    kw: 1
    groups: 66003
    c: 66003
    o: 66003
  long:
    why: The bound grows with the number of terms, and would hide arithmetic as narrow as TF32.
    b: 1
    c: 456
    o: 16
    rows: 6
    columns: 8
    gates: {y: {min_snr_bits: {float32: 18.5, float16: 12.3, bfloat16: 9.3}}}
  extreme: {use: extreme_data, into: x, suite: extreme}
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
    bias: [normal, absent]
    turns: [c, o, b, rows, columns, padding, dilation, bias]

automatic: {max_work: 2**22}

flops: 2 * b * o * out_rows * out_columns * per_group * kh * kw
# Winograd's method makes 6 outputs of k taps from k + 5 products, along each axis with a stride of 1.
least_flops: >
  2 * b * o * per_group * min(out_rows, rows) * min(out_columns, columns)
  * min(rows, kh, (kh + 5) / 6 + kh * (stride[0] > 1)) * min(columns, kw, (kw + 5) / 6 + kw * (stride[1] > 1))
least_read: {x: 1 / product(stride)}  # A stride can step over pixels.
benchmarks:
  three_by_three: {x: [1, 128, 28, 28], o: 128, padding: [1, 1, 1, 1], T: float32}
  pointwise: {x: [1, 256, 28, 28], o: 512, kh: 1, kw: 1, T: float32}
  depthwise: {x: [1, 144, 56, 56], o: 144, groups: 144, padding: [1, 1, 1, 1], T: float32}
