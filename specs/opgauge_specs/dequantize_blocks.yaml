format: 1
op: dequantize_blocks
summary: >
  The values of rows of packed blocks, in GGUF's layouts. Each is exact in float32, except in `q4_k` and `q6_k`, where it
  is rounded once.
reference: opgauge_numpy.blocks:dequantize_blocks
replaceable: true

attributes:
  format: {type: str, values: [q8_0, q4_0, q4_k, q6_k, mxfp4, nvfp4]}
sizes:
  bytes: {multiple_of: block_bytes(format)}
  k: {value: bytes // block_bytes(format) * block_size(format)}
inputs:
  blocks: {dtype: uint8, shape: [n, bytes], blocks: format}
outputs:
  y: {dtype: float32, shape: [n, k], tolerance: exact}

defaults: {n: 3, bytes: 3 * block_bytes(format)}
cases:
  tails: {along: [bytes, n]}
  thresholds: {along: [bytes, n], n: 1, bytes: block_bytes(format), where: n * k < 2**22, turns: format}
  empty: {along: n}
  scales:
    why: A scale may be negative, subnormal, 0, or the largest of its type.
    n: 64
    blocks: {blocks: {scale: [1e-6, 1e-37, 1, 1e4], bits: [8, 140]}}
  model_rows:
    why: The kernels for whole vectors of blocks widen the scales in their own way, and must keep the least and the largest.
    n: 8
    bytes: 4096 // block_size(format) * block_bytes(format)
    each: [{blocks: {blocks: {scale: 1e-6, bits: 8}}}, {blocks: {blocks: {scale: 1, bits: 140}}}]
  zero_blocks: {blocks: {blocks: {zero_rows: true}}}
  many_rows:
    why: Threads start only on large inputs.
    n: 131
    bytes: 1024 // block_size(format) * block_bytes(format)

benchmarks:
  layer: {n: 1024, bytes: 4096 // block_size(format) * block_bytes(format)}
