format: 1
op: row_max
summary: The largest value in each row.
reference: acme_opgauge.reference:row_max

inputs:
  x: {dtype: float32, shape: [rows, n]}
outputs:
  y: {dtype: float32, shape: [rows], tolerance: exact}

cases:
  tails: {along: [n, rows]}
  thresholds: {along: [n, rows]}
  empty: {along: rows}
  hard_data:
  one_nan:
  near_ties:
    why: Comparing in a narrower type picks the wrong value.
    x: {"acme_opgauge.reference:near_ties": {spread: [1e-6, 1e-4]}}
