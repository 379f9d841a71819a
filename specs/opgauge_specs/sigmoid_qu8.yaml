format: 1
op: sigmoid_qu8
summary: >
  The logistic function of 8-bit codes. With real = (x − input_zero_point)·input_scale, y is
  σ(real) / output_scale, rounded half to even, plus output_zero_point, clamped to the limits. Only where float32
  error could cross a half may it be either neighbour. `x` and `out` may each have gaps between their rows, which
  stay untouched. After XNNPACK's `operators/lut-elementwise-nc.c`.
reference: opgauge_numpy.lookup:sigmoid_qu8

inputs:
  x: {dtype: uint8, shape: [batch, channels], strided: true}
attributes:
  input_zero_point:  {type: int, vary: [0, 128, 255]}
  input_scale:       {type: float, vary: [1e-3, 0.11, 0.5]}
  output_zero_point: {type: int}
  output_scale:      {type: float}
  output_min:        {type: int, vary: [30, 129]}
  output_max:        {type: int, vary: [200, 1]}
outputs:
  y: {dtype: uint8, shape: [batch, channels], strided: true, tolerance: interval}
refusals:  # the first that applies decides
  output:
    unsupported: output_scale != 1 / 256 or output_zero_point != 0
    why: The output scale must be 1/256, with zero point 0.
    try: [{output_scale: 1 / 128}, {output_zero_point: 1}]
  channels: {invalid: channels == 0, why: There must be at least one channel., try: {channels: 0}}
  scales:
    invalid: not (is_positive_normal(input_scale) and is_positive_normal(output_scale))
    why: Both scales must be positive normal float32 numbers.
    try:
      - {input_scale: [0, -1, 1e-40, inf, nan]}
      - {output_scale: [0, -1 / 256, nan]}
  limits:
    invalid: output_min >= output_max
    why: output_min must be below output_max.
    try: {output_min: [7, 9], output_max: 7}
  codes:
    invalid: >
      min(input_zero_point, output_zero_point, output_min) < 0
      or max(input_zero_point, output_zero_point, output_max) > 255
    why: Zero points and limits lie in 0..255.

defaults:
  {batch: 3, channels: 256, x: every_code, output_min: 0, output_max: 255,
   input_zero_point: 155, input_scale: 0.0247, output_zero_point: 0, output_scale: 1 / 256}
cases:
  tails: {along: [channels, batch]}
  thresholds: {along: [channels, batch], batch: 1, channels: 3}
  empty: {along: batch}
  strides: {each: [{batch: 1, channels: 37}, {batch: 5, channels: [1, 37, 64, 1025]}, {batch: 1031, channels: 259}]}
  each_parameter:
  large: {each: [{batch: 1031, channels: 1027}]}
  tables:
    why: A rough exponential shows in few entries, so it takes many tables.
    batch: 1
    channels: 319
    input_zero_point: [3, 97, 128, 201]
    input_scale: [0.0039, 0.0123, 0.0171, 0.0313, 0.0402, 0.0625, 0.0777]
  saturated:
    why: The exponential overflows at one end, and 256 must clamp to 255 at the other.
    input_scale: [1, 100, 1e30]

benchmarks:
  one_megabyte: {x: [1024, 1024]}
  strided: {x: [4096, 200], gaps: {x: 56, y: 24}}
