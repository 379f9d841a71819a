format: 1
op: leaky_relu_qu8
summary: >
  Leaky ReLU of 8-bit codes. With real = (x − input_zero_point)·input_scale, times negative_slope if below 0, y is
  real / output_scale, rounded half to even, plus output_zero_point, clamped to the limits. Only where float32
  error could cross a half may it be either neighbour. `x` and `out` may each have gaps between their rows, which
  stay untouched. After XNNPACK's `operators/lut-elementwise-nc.c`.
reference: opgauge_numpy.lookup:leaky_relu_qu8

inputs:
  x: {dtype: uint8, shape: [batch, channels], strided: true}
attributes:
  negative_slope:    {type: float, vary: [0.01, 0.37, 1]}
  input_zero_point:  {type: int, vary: [0, 128, 255]}
  input_scale:       {type: float, vary: [1e-3, 0.11, 0.5]}
  output_zero_point: {type: int, vary: [0, 77, 255]}
  output_scale:      {type: float, vary: [0.004, 0.0303, 0.7]}
  output_min:        {type: int, vary: [30, 129]}
  output_max:        {type: int, vary: [200, 1]}
outputs:
  y: {dtype: uint8, shape: [batch, channels], strided: true, tolerance: interval}
refusals:  # the first that applies decides
  slope:
    invalid: not (is_positive_normal(negative_slope) and negative_slope <= 1)
    why: The slope must be a positive normal float32 number, and at most 1.
    try: {negative_slope: [0, -0.1, 1.0000002, 1e-40, inf, nan]}
  ratio:
    unsupported: float32(input_scale / output_scale) < 2**-8 or float32(input_scale / output_scale) >= 2**8
    why: input_scale / output_scale must be at least 2^−8, and below 2^8.
    try: [{input_scale: 256, output_scale: 1}, {input_scale: 1, output_scale: 257}]
  channels: {invalid: channels == 0, why: There must be at least one channel., try: {channels: 0}}
  scales:
    invalid: not (is_positive_normal(input_scale) and is_positive_normal(output_scale))
    why: Both scales must be positive normal float32 numbers.
    try:
      - {input_scale: [0, -1, inf, nan]}
      - {output_scale: [0, -1, inf, nan]}
      - {input_scale: -1, output_scale: -1}
      - {input_scale: 1e-40, output_scale: 1e-40}
      - {input_scale: 1e-38, output_scale: 2e-38}
      - {input_scale: 2e-38, output_scale: 1e-38}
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
   negative_slope: 0.1, input_zero_point: 113, input_scale: 0.0303, output_zero_point: 120, output_scale: 0.0519}
cases:
  tails: {along: [channels, batch]}
  thresholds: {along: [channels, batch], batch: 1, channels: 3}
  empty: {along: batch}
  strides: {each: [{batch: 1, channels: 37}, {batch: 5, channels: [1, 37, 64, 1025]}, {batch: 1031, channels: 259}]}
  each_parameter:
  large: {each: [{batch: 1031, channels: 1027}]}
  halves:
    why: Power-of-two scales make exact ties, which go to even before the zero point is added, in a tail too.
    batch: 1
    channels: [15, 63, 287]
    negative_slope: [0.5, 0.25]
    input_scale: 1
    output_scale: [1, 2, 4]
    output_zero_point: [120, 77]
  tables:
    why: A fixed-point multiplier shows in few entries, so it takes many tables.
    batch: 1
    channels: 319
    negative_slope: [0.01, 0.2, 0.77]
    input_scale: [0.0123, 0.0402, 0.0777, 0.19]
  ratios:
    why: Both ends of the supported ratio of scales.
    each: [{input_scale: 1, output_scale: 256}, {input_scale: 255.99, output_scale: 1}]

benchmarks:
  one_megabyte: {x: [1024, 1024]}
  strided: {x: [4096, 200], gaps: {x: 56, y: 24}}
