format: 1
op: scaled_matmul
summary: >
  y = (a·scale_a)·(b·scale_b) for float8 matrices, as PyTorch's `_scaled_mm`. Under `tensor`, each matrix has one scale.
  Under `row`, each row of a has one, and each column of b. Under `block`, each run of 128 values in a row of a has one, and
  each square of 128 × 128 in b, as in DeepSeek-V3; the last may be partial. Sums are at least float32.
reference: opgauge_numpy.matmul:scaled_matmul
replaceable: true

dtypes: {F: [float8_e4m3fn, float8_e5m2]}
attributes:
  scaling:   {type: str, values: [tensor, row, block], default: tensor}
  out_dtype: {type: str, values: [float32, float16, bfloat16], default: float32}
sizes:
  m_scales: {value: "1 + (scaling != 'tensor') * (m - 1)"}
  k_scales: {value: "1 + (scaling == 'block') * (ceil(k / 128) - 1)"}
  n_scales: {value: "1 + (scaling == 'row') * (n - 1) + (scaling == 'block') * (ceil(n / 128) - 1)"}
inputs:
  a:       {dtype: F, shape: [m, k]}
  b:       {dtype: F, shape: [k, n], also: [float8_e4m3fn, float8_e5m2]}
  scale_a: {dtype: float32, shape: [m_scales, k_scales]}
  scale_b: {dtype: float32, shape: [k_scales, n_scales]}
outputs:
  y: {dtype: out_dtype, shape: [m, n], tolerance: {ulp: 0.5, slack: 1}}

defaults: {m: 7, k: 48, n: 11, scale_a: {uniform: {low: 0.1, high: 2}}, scale_b: {uniform: {low: 0.1, high: 2}}}
cases:
  tails: {along: [k, m, n], turns: [scaling, out_dtype]}
  thresholds: {along: [m, n, k], into: [a, b], m: 2, n: 2, k: 2, turns: [scaling, out_dtype]}
  empty: {along: [m, n], turns: out_dtype}
  one_nan: {turns: [scaling, out_dtype]}
  blocks:
    why: Each block must meet its own scales, also the partial ones, and also where equal sizes would hide a mix-up.
    each:
      - {m: 1, k: 384, n: 256}
      - {m: 5, k: 300, n: 131}
      - {m: 128, k: 128, n: 128}
      - {m: 131, k: 400, n: 272}
      - {m: 2, k: 256, n: 256, scaling: block, out_dtype: bfloat16}  # Both tables of scales are square.
    turns: out_dtype
  aligned_tiles:
    why: The fast kernels take only aligned sizes, and each of their tiles must find its own scales.
    m: 272
    k: 256
    n: 144
    F: float8_e4m3fn
    out_dtype: [float16, bfloat16]
  codes:
    why: Every finite code must be read rightly, with the subnormal ones and the largest.
    m: 32
    n: 32
    k: 16
    out_dtype: float32
    each:
      - {a: one_hot, b: {wide: {bits: 17}}}
      - {a: {wide: {bits: 17}}, b: {normal: {zeros: 0.9}}}
      - {a: subnormal}
      - {b: subnormal}
      - {a: extremes, b: extremes}
  scales:
    why: Sums pass float16's range before they are scaled, and scales may be far below it.
    k: 256
    a: {normal: {std: 100}}
    b: {normal: {std: 100}}
    each:
      - {scale_a: {uniform: {low: 1e-3, high: 2e-3}}, scale_b: {uniform: {low: 1e-3, high: 2e-3}}}
      - {scale_a: {uniform: {low: 1e-12, high: 2e-12}}, scale_b: {uniform: {low: 1e6, high: 2e6}}}
  long:
    why: The bound grows with k, and would hide sums that keep too few bits, as some float8 units do.
    m: 16
    n: 32
    k: 4112
    out_dtype: float32
    gates: {y: {min_snr_bits: 18}}

unaudited:
  attributes_cached: The shapes of the scales fix the meaning of `scaling`, and the output's array has `out_dtype`.

automatic: {max_work: 2**24}

flops: 2 * m * k * n
benchmarks:
  prefill: {m: 256, k: 4096, n: 1024, F: float8_e4m3fn, out_dtype: bfloat16}
  decode: {m: 1, k: 4096, n: 2048, F: float8_e4m3fn, out_dtype: bfloat16, scaling: row}
