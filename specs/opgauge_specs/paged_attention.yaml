format: 1
op: paged_attention
summary: >
  Attention for one new token of each sequence, over a cache of pages, as in vLLM. Key j of sequence i lies in slot
  j % size of the page `pages[i, j // size]`, for j below `lengths[i]`. A length of 0 gives 0. All other slots, pages and
  entries of `pages` may hold anything, NaN and −1 included.
reference: opgauge_numpy.attention:paged_attention
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
sizes:
  b: {max: 3}
  g: {min: 1, max: 3}
  h: {multiple_of: g, max: 7}
  d: {min: 1, max: 128}  # The group `heads` has a wider one.
  size: {min: 1, max: 256}
  p: {max: 256}
inputs:
  q:       {dtype: T, shape: [b, h, d]}
  k_cache: {dtype: T, shape: [count, size, g, d]}
  v_cache: {dtype: T, shape: [count, size, g, d]}
  pages:   {dtype: int32, shape: [b, p], index: count}
  lengths: {dtype: int32, shape: [b], index: p * size + 1}
attributes:
  scale: {type: float, default: d ** -0.5, vary: [1, 0.02]}
outputs:
  y: {dtype: T, shape: [b, h, d], tolerance: {ulp: 0.5, slack: 1}}
generator:
  function: opgauge_numpy.attention_inputs:page_tables
  makes: [k_cache, v_cache, pages, lengths]
  can_cut: [b, d]

defaults: {b: 3, g: 2, h: 4, d: 16, size: 16, p: 3, count: b * p + 1}
cases:
  tails: {along: [d, size], b: 2}
  page_tails: {use: tails, along: p, b: 2, size: [1, 16], turns: size}
  empty: {along: b}
  hard_data: {into: v_cache}
  one_nan: {generator: {fill: full}, count: b * p}
  each_parameter:
  fills:
    why: A last page may be full, or hold one key, and a sequence may be empty.
    size: [1, 5, 16, 64]
    generator: {fill: [full, whole_pages, one_more, some_empty]}
  fast_paths:
    why: The kernels for the usual pages and head sizes must also end where a page, or a partition of 512 keys, is just full.
    b: 2
    g: 1
    each:
      - {d: 128, size: [16, 32], generator: {fill: [whole_pages, one_more]}}
      - {d: 64, size: 16, p: 64, b: 1, count: 64, generator: {fill: full}}
  page_sizes:
    why: Each pair of a page size and a head size has its own kernel, whose tiles may span several pages or a part of one.
    b: 1
    g: 1
    h: 8
    count: p + 1
    scale: 0.15
    each:
      - {d: 128, size: 8, p: 9, generator: {fill: [any, full]}}
      - {d: 128, size: [64, 128, 256], p: 2, generator: {fill: [any, full]}}
      - {d: 64, size: [64, 128], p: 2}
      - {d: [96, 256], size: [16, 32]}
  serving:
    why: A server's usual kernel meets shared prefixes, large batches, and sequences of two partitions or of dozens.
    g: 1
    d: 128
    each:
      - {p: 4, generator: {order: shared}}
      - {b: 67, p: 2, count: 23}
      - {b: 1, p: 35}
      - {b: 1, h: 2, d: 64, p: 1061, count: 67, generator: {fill: full}}  # The pages repeat, to keep the cache small.
  orders:
    why: Pages lie anywhere in the cache, and sequences with the same prefix share theirs.
    p: [2, 9]
    generator: {order: [in_order, shared, last]}
  unused:
    why: What no sequence uses must not matter, whether it is infinite, huge or ordinary, and nor must the unused entries.
    each:
      - {generator: {unused: [inf, 6e4, 1]}}
      - {generator: {unused_page: [0, 2147483647, -2147483648]}}
  heads:
    why: Real models have groups of 1, 6, 7 or 16 heads, and head sizes of 64 to 256.
    each:
      - {h: 1, g: 1, d: 256}
      - {h: 12, g: 2, d: 128}
      - {h: 28, g: 4, d: 64}
      - {h: 32, g: 8, d: 128}
      - {h: 32, g: 2, d: 80}
      - {h: 71, g: 1, d: 64}
      - {h: 64, g: 64}
      - {b: 67}
  scores:
    why: Scores that are all large, or all far below 0, need their own maximum and more than 16 bits.
    d: 64
    p: [2, 40]
    each:
      - {q: {normal: {std: 8}}}
      - {q: {normal: {mean: 2}}, k_cache: {normal: {mean: [16, -16]}}}
      - {q: {normal: {zero_rows: true}}}
      - {q: {normal: {mean: 40}}, k_cache: {normal: {mean: 40}}, scale: 0.002}
  long:
    why: A long sequence is split between threads, of which those of a short one beside it get nothing.
    g: 1
    d: 32
    each: [{b: 2, p: 257}, {b: 2, size: 256, p: 32}, {b: 4, p: 70, generator: {fill: some_empty}}]
    v_cache: {normal: {mean: 1}}
  large_cache:
    why: Page numbers pass 16 bits.
    g: 1
    d: 4
    size: 1
    count: 66003
    generator: {order: last}
  extreme: {use: extreme_data, into: v_cache, suite: extreme}
  mixed_paths:
    why: A fast kernel is chosen by several of these at once, so the values that models use take turns with each other.
    d: [32, 64, 80, 96, 128, 256]
    size: [1, 8, 16, 32, 64, 128]
    each: [{b: 3, h: 2, g: 2}, {b: 2, h: 4, g: 1}, {b: 2, h: 12, g: 2}, {b: 1, h: 7, g: 1}, {b: 1, h: 16, g: 2}, {b: 8, h: 8, g: 1}]
    p: [1, 2, 5]
    scale: [0.125, 0.07, 0.3]
    generator: {fill: [any, full, one_more, some_empty], order: [shuffled, shared]}
    turns: [each, scale, generator]
    where: count * size * g * d < 2**18

automatic: {max_work: 2**21}

flops: 4 * b * h * p * size * d
# Both counts take the tables to be full, as they are below.
least_read: {k_cache: &used "min(b * p / max(count, 1), 1)", v_cache: *used}
benchmarks:
  decode: {b: 8, h: 32, g: 8, d: 128, size: 16, p: 32, generator: {fill: full, unused: 0}}
  one_long: {b: 1, h: 28, g: 4, d: 128, size: 16, p: 256, generator: {fill: full, unused: 0}}
