format: 1
op: paged
summary: For each sequence, the sum of the first `lengths` slots of its pages.
reference: models.py:paged

dtypes: {T: [float32]}
inputs:
  cache: {dtype: T, shape: [count, size, d]}
  pages: {dtype: int32, shape: [b, p], index: count}
  lengths: {dtype: int32, shape: [b], index: p * size + 1}
generator: {function: "models.py:page_tables", makes: [cache, pages, lengths], can_cut: [b, d]}
outputs:
  y: {dtype: T, shape: [b, d]}

defaults: {count: 11, size: 4, b: 2, p: 3, d: 5}
cases:
  tails: {along: [size, d]}
  fills: {generator: {fill: [any, full]}, cache: [normal, tiny]}
