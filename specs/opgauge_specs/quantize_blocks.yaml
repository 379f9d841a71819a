format: 1
op: quantize_blocks
summary: >
  Packs each row into blocks, in GGUF's layouts. An encoder may choose its scales and its ties, so the blocks are decoded,
  and judged by their distortion. Each block has a limit, and the gates lie just above what the plain encoder scores. The
  values must be finite, and within the range of the format.
reference: opgauge_numpy.encoders:quantize_blocks
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
attributes:
  format: {type: str, values: [q8_0, q4_0, q4_k, q6_k, mxfp4, nvfp4]}
sizes:
  k: {multiple_of: block_size(format)}
  bytes: {value: k // block_size(format) * block_bytes(format)}
inputs:
  x: {dtype: T, shape: [n, k]}
outputs:
  blocks: {dtype: uint8, shape: [n, bytes], tolerance: {check: opgauge_numpy.encoders:check_distortion}}

defaults: {n: 3, k: 3 * block_size(format)}
cases:
  tails: {along: [k, n], T: float32, turns: format}
  thresholds: {along: [k, n], n: 1, k: block_size(format), T: float32, where: n * k < 2**22, turns: format}
  block_counts:
    why: Each format loads each dtype in its own way, several blocks at a time, and must not lose those left over.
    k: [block_size(format), 6 * block_size(format), 35 * block_size(format)]
  empty: {along: n, turns: format}
  gaussian:
    why: Over many blocks, a lazy choice of scales or codes shows in the statistics.
    n: 64
    k: 1024
    # The limits on L2 are 3% above the plain encoder's, whose own spread is 0.4%. Those on SNR are half a bit below,
    # since an encoder that minimizes L2 gives up the exact extreme of each block.
    gates:
      blocks:
        max_relative_l2: {q8_0: 0.00551, q4_0: 0.0885, q4_k: 0.0806, q6_k: 0.01935, mxfp4: 0.1187, nvfp4: 0.098}
        min_snr_bits: {q8_0: 6.9, q4_0: 3.3, q4_k: 3.3, q6_k: 5.2, mxfp4: 3, nvfp4: 3.2}
  model_rows:
    why: Rows of a model's width have kernels of their own, whose choices only the statistics can judge.
    n: 16
    k: 4096
    gates:  # These are the gates of `gaussian`, over as many values.
      blocks:
        max_relative_l2: {q8_0: 0.00551, q4_0: 0.0885, q4_k: 0.0806, q6_k: 0.01935, mxfp4: 0.1187, nvfp4: 0.098}
        min_snr_bits: {q8_0: 6.9, q4_0: 3.3, q4_k: 3.3, q6_k: 5.2, mxfp4: 3, nvfp4: 3.2}
  heavy_tailed:
    why: Trained weights have outliers, which an encoder must not cut off.
    n: 128
    k: 1024
    x: heavy_tailed
    T: float32
    # For mxfp4, the limit also admits a scale that is rounded up so that nothing is cut off, which scores 0.132.
    gates:
      blocks:
        max_relative_l2: {q8_0: 0.00696, q4_0: 0.111, q4_k: 0.0928, q6_k: 0.0229, mxfp4: 0.135, nvfp4: 0.0951}
        min_snr_bits: {q8_0: 6.5, q4_0: 3, q4_k: 3, q6_k: 4.9, mxfp4: 2.8, nvfp4: 3.1}
  hard_blocks:
    why: Blocks of zeros, of one sign, of one value, or with one outlier, and blocks that differ widely in size.
    n: 8
    T: [float32, bfloat16]
    x:
      - {normal: {zero_rows: true}}
      - {normal: {zeros: 0.9}}
      - {uniform: {low: -3, high: -1}}
      - {uniform: {low: 1, high: 3}}
      - {constant: {low: -4, high: 4}}
      - {one_hot: {background: 0.01}}
      - integers
      - row_scales
      - {wide: {bits: 8}}
  magnitudes:
    why: A scale may be subnormal, or too small for its type, and its reciprocal may then overflow.
    n: 8
    T: float32
    x: {normal: {std: [1e-38, 1e-36, 1e-20, 1e-7, 1e-5, 1e-3, 0.02, 300]}}
  vanishing_rows:
    why: The kernels for whole vectors of blocks, in each dtype, must also survive a scale that is 0 or nearly so.
    n: 4
    k: 2048
    each:
      - {x: {normal: {std: 1e-36, zero_rows: true}}, T: [float32, bfloat16]}
      - {x: {normal: {std: 1e-5, zero_rows: true}}, T: float16}
  large_values:
    why: The values may pass float16's range while their scales fit.
    T: float32
    each:
      - {format: [q8_0, q4_0, q4_k, q6_k], x: {normal: {std: 5e4}}}
      - {format: mxfp4, x: {normal: {std: [5e4, 1e30]}}}

unaudited:
  nan_lost: The values must be finite.
  narrow_arithmetic: Rounding the values to 11 bits is far below a step of any format.
  narrow_when_large: Rounding the values to 11 bits is far below a step of any format.

benchmarks:
  layer: {x: [256, 4096], T: float32}
