format: 1
op: knn
summary: >
  The k best vectors for each query, best first, by a metric of `pairwise_distance`: the largest for
  `inner_product`, else the smallest. With k > n the rest is index −1 at the worst finite float32. Any choice
  among ties, or among distances closer than their error bounds, conforms. The indices in a row are distinct,
  and each distance belongs to its index. NaN is not specified. After Faiss.
reference: opgauge_numpy.search:knn

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  # With few components, signed data could make Bray-Curtis divide by zero.
  queries: {dtype: T, shape: [m, d], nonnegative: &domain metric == 'jensen_shannon' or metric == 'bray_curtis' and d < 4}
  vectors: {dtype: T, shape: [n, d], nonnegative: *domain}
attributes:
  k:      {type: int, vary: [1, 4]}
  metric: {type: str, values: [inner_product, l1, l2, lp, linf, canberra, bray_curtis, jensen_shannon]}
  p:      {type: float, default: 2, when: metric == 'lp', vary: [0.5, 1, 2, 3]}
outputs:
  distances: {dtype: float32, shape: [m, k], tolerance: {ulp: 0.5, slack: 1}}
  indices:   {dtype: int64,   shape: [m, k], tolerance: {check: "opgauge_numpy.search:check_knn"}}
refusals:
  k: {invalid: k < 1, why: k must be at least 1.}
  p: {invalid: not 0 < p < inf, why: p must be positive and finite.}

defaults: {m: 4, n: 23, d: 19, k: 5, p: 2.5}
cases:
  tails: {along: [d, m, n], T: float32, k: 9, turns: metric}
  narrow_tails: {use: tails, along: [d, m, n], T: [float16, bfloat16], turns: metric}
  k_tails: {use: tails, along: k, n: 150, d: 3, m: 2, T: float32, metric: [l2, inner_product]}
  thresholds: {along: [m, n, d], m: 1, n: 3, d: 2, k: 2, turns: [metric, T]}
  empty: {along: [m, n], turns: T}
  hard_data: {T: float32, k: n, where: metric != 'bray_curtis'}
  narrow_data: {use: hard_data, T: [float16, bfloat16], metric: [l2, inner_product, canberra], turns: metric}
  powers: {metric: lp, p: [0.5, 1, 2, 3], turns: T}
  sentinels: {why: "One, all, and more than there are.", k: [1, n, n + 1, 3 * n]}
  ties: {why: Equal distances must not repeat an index., n: 150, k: [7, 60], vectors: duplicates, turns: T}
  near: {why: The nearest vector is the query itself., vectors: {near: {input: queries, noise: [0, 1e-3]}}, p: [2, 2.5], turns: T}
  negative:
    why: With every score below 0, a zero start or a zero-padded tile wins.
    metric: inner_product
    queries: {uniform: {low: 1, high: 2}}
    vectors: {uniform: {low: -2, high: -1}}
  sorted:
    why: The best vectors all lie in the first tile, or each one beats all before it.
    metric: [l2, inner_product]
    each: [{n: 4099, k: 130}, {n: 66003, k: 3}]
    m: 1
    d: 1
    T: float32
    queries: {uniform: {low: 2, high: 3}}
    vectors: [{ramp: {start: -1, stop: 1}}, {ramp: {start: 1, stop: -1}}]
  large_k: {k: [256, 257, 1024, 1025, 2049], n: [1030, 4099], m: 2, d: 3, metric: [l2, inner_product], turns: T}
  past_thresholds:
    why: A long run in each dimension, under both orders.
    T: float32
    metric: [l2, inner_product]
    each: [{m: 66003, n: 2, d: 1, k: 1}, {m: 1, n: 66003, d: 2}, {m: 1, n: 2, d: 66003, k: 2}]
    vectors: {normal: {mean: 1}}
    queries: {normal: {mean: 1}}
  tiles: {why: Each metric merges many tiles., each: [{m: 9, n: 4099, d: 4}], k: 20, T: float32}
  large:
    why: Libraries switch to a matrix product when sizes are large together, and then an offset cancels.
    metric: [l2, inner_product]
    queries: {normal: {mean: 100}}
    vectors: {normal: {mean: 100}}
    each: [{m: 1030, n: 9, d: 128}, {m: 130, n: 1030, d: 5}]
    T: float32
  long:
    why: The bound grows with d, and would hide arithmetic as narrow as TF32.
    m: 16
    n: 16
    k: 16
    d: 4099
    metric: [inner_product, l2]
    gates: {distances: {min_snr_bits: 18.7}}
  extreme: {use: extreme_data, suite: extreme, metric: [l1, l2, linf]}

unaudited:
  nan_lost: NaN is not specified.

flops: 2 * m * n * d  # as a matrix product would need
benchmarks:
  many_queries: {queries: [1000, 128], n: 100000, k: 10, metric: l2, T: float32, sample: {m: 8}}
  few_queries: {queries: [4, 128], n: 100000, k: 100, metric: inner_product, T: float32}
  some_queries: {queries: [64, 128], n: 100000, k: 10, metric: l1, T: float32, sample: {m: 8}}
