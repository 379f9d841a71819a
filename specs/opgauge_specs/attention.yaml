format: 1
op: attention
summary: >
  y = softmax(scores)·v, as ONNX's Attention and FlashAttention have it. Query head i uses the keys of head i // (h / g).
  A score is scale·q·k, then softcap·tanh(score / softcap) unless `softcap` is 0, then plus the mask. Under `top_left`,
  query i sees the keys up to i, and under `bottom_right` those up to i + n − m. With either, a `window` other than 0
  hides all but that many positions at the end of this range. A query that sees no key gives 0.
reference: opgauge_numpy.attention:attention
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
sizes:
  b: {max: 3}
  g: {min: 1, max: 3}
  h: {multiple_of: g, max: 7}
  d: {min: 1, max: 128}  # Wider heads have groups of their own below.
  e: {max: 128}
  mask_b: {one_of: [b, 1]}
  mask_h: {one_of: [h, 1]}
inputs:
  q:    {dtype: T, shape: [b, h, m, d]}
  k:    {dtype: T, shape: [b, g, n, d]}
  v:    {dtype: T, shape: [b, g, n, e]}
  mask: {dtype: T, shape: [mask_b, mask_h, m, n], optional: true}
attributes:
  scale:   {type: float, default: d ** -0.5, vary: [1, 0.02]}
  causal:  {type: str, values: [none, top_left, bottom_right], default: none}
  window:  {type: int, default: 0, vary: [1, 4]}
  softcap: {type: float, default: 0, vary: [1.5, 30]}
outputs:
  y: {dtype: T, shape: [b, h, m, e], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  negative: {invalid: window < 0 or softcap < 0, why: Neither the window nor the cap may be negative.}

defaults: {b: 2, g: 2, h: 4, m: 5, n: 19, d: 16, e: d, mask: absent}
cases:
  tails: {along: [n, m], b: 1, turns: causal}
  head_tails: {use: tails, along: [d, e], b: 1, turns: causal}
  decode_tails: {use: tails, along: n, m: 1, d: 64, causal: [none, bottom_right], turns: causal}
  thresholds: {along: [n, m], into: v, b: 1, g: 1, h: 1, m: 2, n: 3, d: 4, turns: causal}
  empty: {along: [b, m], turns: causal}
  hard_data: {into: v, n: [5, 300], turns: [n, causal]}
  one_nan: {causal: none}
  each_parameter: {m: 11, where: window == 0 or causal != 'none'}
  heads:
    why: Real models have groups of 1, 3, 6, 7 or 16 heads, and a kernel that packs a group into a tile may divide it wrongly.
    each:
      - {h: 1, g: 1}
      - {h: 9, g: 3}
      - {h: 12, g: 2}
      - {h: 28, g: 4}
      - {h: 32, g: 8}
      - {h: 32, g: 2}
      - {h: 71, g: 1}
      - {h: 64, g: 64}
      - {h: 128, g: 8}
      - {b: 67, h: 2, g: 1}
    m: [1, 7]
    turns: causal
  head_sizes:
    why: Libraries have a kernel for each head size that models use, and some models have narrower values than keys.
    b: 1
    g: 1
    h: 2
    n: 131
    each: [{d: 40}, {d: 64}, {d: 80}, {d: 96}, {d: 112}, {d: 128}, {d: 256}, {d: 192, e: 128}, {d: 576, e: 512}]
    m: [1, 67]
    turns: causal
  corners:
    why: The two corners differ where m ≠ n. Under `bottom_right`, the first m − n queries see nothing.
    b: 1
    g: 1
    h: 2
    d: 64
    causal: [top_left, bottom_right]
    each:
      - {m: 1, n: 70}
      - {m: 2, n: 65}
      - {m: 70, n: 3}
      - {m: 64, n: 192}
      - {m: 192, n: 64}
      - {m: 131, n: 131}
      - {m: 256, n: 256}
      - {m: 67, n: 531}
      - {m: 128, n: 165, causal: bottom_right}  # The diagonal crosses two tiles of keys for each tile of queries.
  windows:
    why: A window may end inside a tile or at its edge, hide whole tiles, or be longer than the keys.
    b: 1
    g: 1
    h: 2
    causal: [top_left, bottom_right]
    each:
      - {m: 1, n: 300, window: [1, 64, 299]}
      - {m: 67, n: 131, window: [1, 17, 64, 130, 131, 4096]}
      - {m: 256, n: 256, window: [63, 64], causal: top_left}
      - {m: 256, n: 256, window: [65, 128], causal: bottom_right}
      - {m: 37, n: 5, window: [2, 9]}
      - {m: 5, n: 19, window: [20, 2147483647]}
  masks:
    why: A mask may be shared by all heads, all sequences, or both.
    mask: normal
    each: [{mask_b: [b, 1], mask_h: [h, 1], m: [1, 5]}, {b: 1, m: 64, n: 128, mask_h: [h, 1]}, {b: 1, m: 67, n: 131}]
    turns: causal
  masked:
    why: >
      Masks hide keys with −∞, −10,000 or the type's lowest number. Where the first tiles are all hidden, a running maximum
      that is still −∞ makes NaN.
    g: 1
    h: 2
    each: [{n: 3}, {n: 1031}, {b: 1, m: 64, n: 256}]
    mask: {opgauge_numpy.attention_inputs:mask: {fill: [-inf, -1e4, -1e39]}}
    causal: none
  hidden_rows:
    why: A query whose keys are all hidden, by the mask alone or with the causal rule, gives 0.
    each: [{n: 3}, {m: 1, n: 600}, {b: 1, m: 64, n: 128}]
    mask: {opgauge_numpy.attention_inputs:mask: {fill: -inf, hidden_rows: 0.3}}
  together:
    why: The cap comes after the scale and before the mask, and no key that is hidden may come back through it.
    softcap: [2, 50]
    q: {normal: {std: 8}}
    each:
      - {mask: normal, causal: none}
      - {mask: {opgauge_numpy.attention_inputs:mask: {fill: -inf}}, causal: none}
      - {mask: normal, causal: bottom_right, window: 7}
      - {b: 1, m: 64, n: 128, causal: top_left}
      - {b: 1, m: 64, n: 67, causal: none}
      - {m: 1, n: 300, causal: none}
  far_past_the_cap:
    why: A tanh that is made from an exponential overflows on scores far beyond the cap.
    softcap: 2
    q: {normal: {std: 200}}
    m: [1, 17]
    turns: causal
  fast_paths:
    why: The kernels for the usual head sizes, in decoding and at whole tiles, each need the mask, the window and the cap too.
    b: 1
    g: 1
    d: [64, 128, 256]
    q: {normal: {std: 2}}
    mask: normal
    softcap: 5
    causal: bottom_right
    each: [{h: 4, m: 1, n: 1100, window: 600}, {h: 2, m: 64, n: 256, window: 100}]
  speculative:
    why: A few queries over a cache have kernels of their own, which need the corner, the window and the given scale.
    b: 1
    g: 1
    h: 2
    m: 4
    n: 161
    d: [64, 128, 256]
    scale: 0.15
    causal: bottom_right
    window: [0, 100]
  packed_groups:
    why: At the usual head sizes, the heads of a group share a tile, with a kernel for each size of group.
    b: 1
    g: 2
    each:
      - {m: 1, n: 257, d: 64, h: [6, 16]}
      - {m: 1, n: 65, d: 128, h: [8, 12, 14, 16, 32]}
      - {m: 1, n: 33, d: 256, h: [4, 16]}
      - {m: 64, n: 64, d: 64, h: 6}
      - {m: 64, n: 64, d: 128, h: 8}
    causal: [none, bottom_right]
    turns: causal
  unmasked_paths:
    why: >
      Many fast kernels take no mask. Each must still handle a window of whole tiles, one that is longer than the keys,
      queries that see nothing, and the cap.
    b: 1
    g: 1
    h: 1
    causal: bottom_right
    each:
      - {d: [64, 128, 256], m: 64, n: 128, window: 64}
      - {d: [64, 128, 256], m: 40, n: 24, window: 32}
      - {d: [128, 256], m: [1, 32], n: 64, softcap: 2}
  hard_rows:
    why: The kernels for heads of 128 must also survive large scores, hidden tiles and hidden rows.
    b: 1
    g: 1
    h: 4
    d: 128
    m: [1, 16]
    n: 131
    causal: none
    each:
      - {q: {normal: {mean: 2}}, k: {normal: {mean: 16}}}
      - {mask: {opgauge_numpy.attention_inputs:mask: {fill: -inf, hidden_rows: 0.3}}}
  widest:
    why: A head that is too wide for one tile is split, in its values as well as its keys.
    b: 1
    g: 1
    h: 2
    n: 35
    each: [{d: 192, m: 17}, {d: 512, m: [1, 17]}]
    causal: [none, bottom_right]
    turns: causal
  scores:
    why: >
      Scores that are all large overflow without their maximum, and lose their differences in 16 bits. Scores that are all
      far below 0 vanish under a maximum that starts from 0, and lose to a hidden key that is only lowered.
    g: 1
    h: 2
    d: 64
    each:
      - {q: {normal: {std: 8}}}
      - {q: {normal: {mean: 2}}, k: {normal: {mean: [16, -16]}}}
      - {q: {normal: {zero_rows: true}}}
      - {q: tiny}
      - {q: {normal: {mean: 1}}, k: {ramp: {start: [-4, 40], stop: 20}}}
      - {mask: {normal: {mean: -3e4}}}
    m: [1, 17]
    n: [19, 192]
    turns: causal
  large_dots:
    why: Before it is scaled, q·k may be too large for float16.
    d: 64
    q: {normal: {mean: 40}}
    k: {normal: {mean: 40}}
    scale: 0.002
    turns: causal
  far_below:
    why: A key that the causal rule only lowers, by 10,000 or by float16's largest number, beats scores that are lower still.
    d: 64
    q: {normal: {mean: 40}}
    k: {normal: {mean: -40}}
    scale: 1
    causal: [top_left, bottom_right]
  long:
    why: A long cache is split between threads, and the bound would hide narrow sums over it.
    b: 1
    g: 1
    h: 4
    m: 1
    n: [4099, 8192]
    d: 64
    causal: none
    v: {normal: {mean: 1}}
    gates: {y: {min_snr_bits: {float32: 18, float16: 11.5, bfloat16: 8.5}}}
  prefill:
    why: Threads and skipped tiles start only where all sizes are large.
    b: 1
    g: 1
    h: 2
    each: [{m: 515, n: 515, d: 64}, {m: 128, n: 1024, d: 128}]
    turns: causal
  many_tiles:
    why: A kernel may have room for only so many splits of the keys, or tiles of queries. Its dtypes share that code.
    b: 1
    g: 1
    h: 1
    each:
      - {m: 1, n: 8451, d: 64, T: bfloat16, causal: none}
      - {m: 1, n: 33001, d: 8, T: float32, causal: none}
      - {m: 1091, n: 1091, d: 16, T: float16, causal: top_left}
  no_keys: {n: 0, suite: extreme}
  extreme: {use: extreme_data, into: v, causal: none, suite: extreme}
  mixed_paths:
    why: A fast kernel is chosen by several of these at once, so the values that models use take turns with each other.
    d: [32, 64, 80, 96, 128, 256]
    m: [1, 2, 8, 33, 64, 128]
    n: [64, 131, 256]
    each: [{b: 2, h: 2, g: 2}, {b: 1, h: 4, g: 2}, {b: 1, h: 4, g: 1}, {b: 2, h: 3, g: 1}, {b: 1, h: 6, g: 1}, {b: 1, h: 8, g: 1}]
    causal: [none, top_left, bottom_right]
    window: [0, 0, 0, 24, 64, 4096]
    softcap: [0, 0, 0, 3]
    scale: [0.125, 0.07, 0.3]
    mask: [absent, absent, normal]
    turns: [each, causal, window, softcap, scale, mask]
    where: window == 0 or causal == 'bottom_right' or (causal == 'top_left' and m <= n)

automatic: {max_work: 2**22}

flops: 2 * b * h * m * n * (d + e) / (1 + (causal != 'none' and m == n))
# Only the visible scores count. Under a causal rule, min(m, n) queries see a growing number of keys, on average at
# least the mean of the first one's and the last one's. A mask is taken to hide nothing more.
least_flops: >
  2 * b * h * (d + e) * ((causal == 'none') * m * n + (causal != 'none') * min(m, n) / 2 * (
  min(window + n * (window == 0), 1 + (causal == 'bottom_right') * max(n - m, 0))
  + min(window + n * (window == 0), n - (causal == 'top_left') * max(n - m, 0))))
least_read:
  q: max(causal == 'none', min(m, n) / max(m, 1))
  k: &seen >
    min(n, m + (causal == 'none') * n + (causal == 'bottom_right') * (window + n * (window == 0) - 1)) / max(n, 1)
  v: *seen
  mask: causal == 'none'
benchmarks:
  prefill: {b: 1, h: 8, g: 2, m: 768, n: 768, d: 128, causal: top_left}
  no_mask: {b: 1, h: 12, g: 12, m: 577, n: 577, d: 64, causal: none}
  decode: {b: 1, h: 28, g: 4, m: 1, n: 4096, d: 128, causal: none}
