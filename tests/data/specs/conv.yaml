format: 1
op: conv
summary: A convolution of one image, with groups.
reference: models.py:conv

dtypes: {T: [float32]}
attributes:
  stride: {type: int, length: 2, default: [1, 1], vary: [[2, 1], [1, 3]]}
  padding: {type: int, length: 4, default: [0, 0, 0, 0], vary: [[1, 0, 2, 3]]}
  groups: {type: int, default: 1}
sizes:
  c: {multiple_of: groups}
  o: {multiple_of: groups}
  kh: {max: 5}
  kw: {max: 5}
  rows: {min: kh}
  columns: {min: kw}
  per_group: {value: c // groups}
  out_rows: {value: "(rows + padding[0] + padding[2] - kh) // stride[0] + 1"}
  out_columns: {value: "(columns + padding[1] + padding[3] - kw) // stride[1] + 1"}
inputs:
  x: {dtype: T, shape: [c, rows, columns]}
  w: {dtype: T, shape: [o, per_group, kh, kw]}
outputs:
  y: {dtype: T, shape: [o, out_rows, out_columns]}
refusals:
  stride: {invalid: min(stride) < 1}

defaults: {c: 3, o: 2, rows: 7, columns: 6, kh: 3, kw: 2}
cases:
  tails: {along: [rows, c]}
  each_parameter:
  groups: {groups: [2, 3]}
  same: {padding: [kh // 2, 0, kh // 2, 1], stride: [[1, 1], [2, 2]], where: "stride != (2, 2) or out_rows > 1"}
