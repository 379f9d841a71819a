format: 1
op: dequantize
summary: >
  Unpacks unsigned codes, the first from the most significant bits. Every step rounds to bfloat16:
  lo = bf16(range_min), hi = bf16(range_max), step = (hi − lo) / bf16(2^bits − 1), y = bf16(code)·step + lo.
  `transpose_output` reverses all axes. After XLA's `hlo/builder/lib/quantize.h`.
reference: opgauge_numpy.quantize:dequantize

inputs:
  packed: {dtype: uint32, shape: [..., n]}
attributes:
  bits:             {type: int, values: [8, 16]}
  range_min:        {type: float, vary: [0, -100.3, 2.5]}
  range_max:        {type: float, vary: [0, 1e4, -1.25]}
  mode:             {type: str, values: [MIN_COMBINED], default: MIN_COMBINED}
  transpose_output: {type: bool, default: false}
outputs:
  y: {dtype: bfloat16, shape: [..., n * 32 // bits], reversed: transpose_output, tolerance: exact}
refusals:
  mode:  {invalid: mode != 'MIN_COMBINED', why: The only mode is MIN_COMBINED., try: {mode: [MIN_FIRST, SCALED]}}
  bits:  {invalid: "bits not in (8, 16)", why: A code has 8 or 16 bits., try: {bits: [4, 32]}}
  dtype:
    invalid: dtype(packed) != 'uint32'
    why: The words must be uint32.
    try: {packed: {codes: {dtype: [int32, uint8]}}}

defaults: {batch: 3, n: 19, range_min: -1.3, range_max: 2.7}
cases:
  tails: {along: [n, batch]}
  thresholds: {along: [n, batch], batch: 2, n: 1}
  empty: {along: batch}
  ranks: {n: 3}
  each_parameter:
  extremes: {packed: extremes}
  every_code:
    why: Rounding once, instead of at every step, changes 107 of the 256 codes for the range [−1.3, 2.7].
    batch: 2
    each:
      - {bits: 8, n: 32, packed: {every_code: {bits: 8}}}
      - {bits: 16, n: 16384, packed: {every_code: {bits: 16}}}
    range_max: [2.7, 0.221, 255, -1.3]
  ranges:
    why: Ends that are bfloat16 ties, that are far apart, or that are very small.
    n: 71
    each:
      - {range_min: 1.00390625, range_max: 3.0234375}
      - {range_min: -1e-3, range_max: 7e11}
      - {range_min: -3e-12, range_max: 5e-12}
  large: {batch: [[259], [7, 37]], n: 131}

benchmarks:
  large: {packed: [1024, 1024], bits: 8}
  wide_codes: {packed: [1024, 2048], bits: 16, transpose_output: false}
