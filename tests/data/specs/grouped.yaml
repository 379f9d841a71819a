format: 1
op: grouped
summary: Attention in which several query heads share one head of keys.
reference: models.py:grouped

dtypes: {T: [float32, float16]}
sizes:
  g: {max: 8}
  h: {multiple_of: g, max: 32, try: {h: 5, g: 2}}
  mask_heads: {one_of: [h, 1]}
inputs:
  q: {dtype: T, shape: [h, m, d]}
  k: {dtype: T, shape: [g, n, d]}
  mask: {dtype: T, shape: [mask_heads, m, n], also: float32}
outputs:
  y: {dtype: T, shape: [h, m, d]}

defaults: {g: 2, h: 6, m: 3, n: 4, d: 2}
cases:
  tails: {along: [h, g]}
  thresholds: {along: h}
  masks: {mask_heads: [1, h], h: 6 * g}
