format: 1
op: packed
summary: Some rows of a table of packed blocks, times a float8 factor.
reference: models.py:packed

dtypes: {F: [float8_e4m3fn, float8_e5m2, float8_e8m0fnu, float4_e2m1fn]}
attributes:
  format: {type: str, values: [q8_0, q4_0, q4_k, q6_k, mxfp4, nvfp4]}
  result: {type: str, values: [float32, bfloat16]}
sizes:
  bytes: {multiple_of: block_bytes(format)}
  k: {value: bytes // block_bytes(format) * block_size(format)}
inputs:
  factor: {dtype: F, shape: [m]}
  table: {dtype: uint8, shape: [n, bytes], blocks: format}
  rows: {dtype: int32, shape: [m], index: n}
outputs:
  y: {dtype: result, shape: [m, k], tolerance: {ulp: 0.5}}

cases:
  blocks: {bytes: 3 * block_bytes(format), turns: result}
  small_scales: {table: {blocks: {scale: 1e-6}}, turns: [format, result]}
  hard_data: {turns: [format, result]}
