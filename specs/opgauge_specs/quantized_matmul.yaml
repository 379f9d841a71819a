format: 1
op: quantized_matmul
summary: >
  y = x·wᵀ, where each row of w is packed in blocks, in GGUF's layouts. Sums are at least float32. A kernel that rounds x to
  8 bits, as ggml does, conforms at the level `int8`.
reference: opgauge_numpy.blocks:quantized_matmul
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
attributes:
  format: {type: str, values: [q8_0, q4_0, q4_k, q6_k, mxfp4, nvfp4]}
sizes:
  k: {multiple_of: block_size(format)}
  bytes: {value: k // block_size(format) * block_bytes(format)}
inputs:
  x:      {dtype: T, shape: [m, k]}
  blocks: {dtype: uint8, shape: [n, bytes], blocks: format}
outputs:
  y: {dtype: T, shape: [m, n], tolerance: {ulp: 0.5, slack: 1}}

defaults: {m: 3, n: 11, k: 2 * block_size(format)}
cases:
  tails: {along: [m, n], k: block_size(format), turns: format}
  block_counts:
    why: Kernels take two or four blocks at a time, and keep two or three tiles of k in flight.
    k: [block_size(format), 3 * block_size(format), 5 * block_size(format), 6 * block_size(format), 12 * block_size(format)]
    each: [{m: 1, n: 16}, {m: 5, n: 11}]
  tiles:
    why: Each format has a kernel for one row, one for a few, and one for whole tiles, often with k of exactly three.
    each: [{m: 1, n: 67, k: 768}, {m: 8, n: 32, k: 768}, {m: 64, n: 64, k: "3 * max(128, block_size(format))"}, {m: 35, n: 67, k: 768}]
  thresholds: {along: [m, n, k], m: 1, n: 2, k: block_size(format), T: float32, where: "max(m, n) * k < 2**22", turns: format}
  empty: {along: [m, n], turns: format}
  hard_data: {turns: format}
  one_nan: {turns: format}
  hard_blocks:
    why: A block of x may be all zeros, or so small that the reciprocal of its scale overflows. A weight's scale may be subnormal.
    each:
      - {x: {normal: {zero_rows: true}}}
      - {x: {normal: {std: 1e-36}}, T: [float32, bfloat16]}
      - {x: {normal: {mean: 4}}}
      - {blocks: {blocks: {zero_rows: true}}}
      - {blocks: {blocks: {scale: 1e-6}}}
      - {blocks: {blocks: {scale: 0.002, bits: 6}}}
  hard_scales:
    why: The kernels for one row and for whole tiles each decode the scales themselves, subnormal ones included.
    m: [1, 40]
    n: 16
    blocks: {blocks: {scale: 1e-5}}
    T: float32
  large_activations:
    why: The kernels for one row and for whole tiles may each pass x through float16, whose range is too small for it.
    n: 16
    x: {normal: {std: 1e5}}
    each: [{m: 1, T: bfloat16}, {m: 32, T: [float32, bfloat16]}]
  large_sums:
    why: The sum of a block of x, which meets the block's offset, may pass float16's range while the result fits.
    format: [q4_0, q4_k]
    x: {normal: {mean: 4000, std: 1000}}
    blocks: {blocks: {scale: 1e-4}}
  one_weight:
    why: Where x picks one weight, no other error can hide a wrong code, such as the lowest.
    m: 64
    n: 32
    k: block_size(format)
    x: one_hot
  lowest_code:
    why: Reading −128 as −127 costs about one rounding of bfloat16, so it shows only where that type holds the weights exactly.
    format: q8_0
    m: [1, 40]
    n: 16
    blocks: {values: {of: [128, 44]}}  # The scale is 9/128, and the codes are −128 and 44 in turn.
  long:
    why: The bound grows with k, and would hide narrow sums.
    m: 8
    n: 32
    k: 4096 + block_size(format)
    T: float32
    gates: {y: {min_snr_bits: 17.5}}
  deep_tiles:
    why: The kernel for whole tiles has sums of its own, and may split k only at a model's width.
    m: 16
    n: 16
    k: 4096
    T: float32
    gates: {y: {min_snr_bits: 17.5}}
  mixed_paths:
    why: A fast kernel is chosen by several of these at once, so the values that models use take turns with each other.
    m: [1, 2, 4, 8, 16, 33, 64]
    n: [4, 16, 24, 33, 64]
    k: [256, 512, 768, 1280, 2048]
    x: [normal, row_scales, {normal: {mean: 2}}]
    turns: [n, k, x]

automatic: {max_work: 2**27}

flops: 2 * m * k * n
benchmarks:
  decode: {m: 1, k: 4096, n: 4096, T: float32, sample: {n: 64}}
  prefill: {m: 96, k: 4096, n: 1024, T: float32, sample: {m: 4}}
