format: 1
op: swiglu
summary: >
  y = silu(gate)·up, the gated activation of most language models. The limit is that of `silu`, and one product. At
  `standard`, a 16-bit kernel may round silu(gate) to its type first.
reference: opgauge_numpy.activations:swiglu
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  gate: {dtype: T, shape: [..., n]}
  up:   {dtype: T, shape: [..., n]}
outputs:
  y: {dtype: T, shape: [..., n], tolerance: {ulp: 0.5, slack: 1}}

defaults: {batch: 3, n: 37}
cases:
  tails: {along: [n, batch]}
  thresholds: {along: [n, batch], batch: 1, n: 2}
  empty: {along: batch}
  ranks:
  hard_data:
  one_nan:
  whole_range: {along: n, into: gate, batch: 1, up: {uniform: {low: 0.5, high: 1}}}
  exact_product:
    why: A factor that is a power of two leaves one rounding, so its direction shows.
    n: 300
    up: {values: {of: [1, -2, 0.5]}}

benchmarks:
  prefill: {gate: [256, 14336]}
  decode: {gate: [1, 14336]}
