format: 1
op: pairwise_distance
summary: |
  The distance from every query a to every vector b. After Faiss's `gpu/impl/DistanceUtils.cuh`, without its NaNs
  at zeros. Computing `l2` as ‖a‖² + ‖b‖² − 2a·b cancels, and doesn't conform.

  - `inner_product`: Σ a·b
  - `l1`: Σ |a − b|
  - `l2`: Σ (a − b)², with no root
  - `lp`: Σ |a − b|^p, with no root
  - `linf`: max |a − b|; with a NaN it is not specified
  - `canberra`: Σ |a − b| / (|a| + |b|), where a 0/0 term is 0
  - `bray_curtis`: Σ |a − b| / Σ |a + b|, where 0/0 is NaN
  - `jensen_shannon`: ½ Σ (a·ln(a/m) + b·ln(b/m)) with m = (a + b)/2, for inputs ≥ 0; 0·ln 0 is 0
reference: opgauge_numpy.distance:pairwise_distance

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  queries: {dtype: T, shape: [m, d], nonnegative: metric == 'jensen_shannon'}
  vectors: {dtype: T, shape: [n, d], nonnegative: metric == 'jensen_shannon'}
attributes:
  metric: {type: str, values: [inner_product, l1, l2, lp, linf, canberra, bray_curtis, jensen_shannon]}
  p:      {type: float, default: 2, when: metric == 'lp', vary: [0.5, 1, 2, 3]}
outputs:
  distances: {dtype: float32, shape: [m, n], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  p: {invalid: not 0 < p < inf, why: p must be positive and finite.}

defaults: {m: 5, n: 7, d: 19, p: 2.5}
cases:
  tails: {along: [d, m, n], T: float32}
  narrow_tails: {use: tails, along: [d, m, n], T: [float16, bfloat16], turns: metric}
  thresholds: {along: [m, n, d], m: 1, n: 2, d: 2, turns: [metric, T]}
  empty: {along: [m, n], turns: T}
  hard_data:
  one_nan: {where: metric != 'linf', turns: T}
  powers: {metric: lp, p: [0.1, 0.5, 1, 1.5, 2, 3, 4, 7], queries: {normal: {zeros: 0.3}}, vectors: {normal: {zeros: 0.3}}}
  near:
    why: A row against itself, and nearly equal vectors, where an expanded formula cancels.
    vectors: {near: {input: queries, noise: [0, 1e-3]}}
    p: [1, 2, 2.5]
  past_thresholds:
    why: Each metric meets a long run in each dimension.
    T: float32
    each: [{m: 66003, n: 1, d: 1}, {m: 1, n: 66003, d: 1}, {m: 1, n: 1, d: 66003}]
  blocks:
    why: Full tiles, and partial ones, in every dimension at once.
    each: [{m: 27, n: 70, d: 35}]
  large:
    why: Libraries switch to a matrix product when sizes are large together, and then an offset cancels.
    metric: [l2, inner_product]
    queries: {normal: {mean: 100}}
    vectors: {normal: {mean: 100}}
    each: [{m: 1030, n: 9, d: 128, T: float32}, {m: 130, n: 1030, d: 5, T: float32}, {m: 260, n: 130, d: 9, T: float16}]
  long:
    why: The bound grows with d, and would hide arithmetic as narrow as TF32.
    m: 16
    n: 16
    d: 4099
    each: [{T: float32}, {T: [float16, bfloat16], metric: [inner_product, l2]}]
    gates: {distances: {min_snr_bits: 18.7}}
  extreme: {use: extreme_data, suite: extreme, p: 2}

flops: 2 * m * n * d  # as a matrix product would need
benchmarks:
  medium: {queries: [256, 128], n: 4096, T: float32, sample: {m: 16}}
  narrow: {queries: [256, 128], n: 4096, T: [float16, bfloat16], metric: l2, sample: {m: 16}}
