format: 1
source: normalize.c
kernels:
  l2_normalize:
    symbol: l2_normalize_by_fours
    dtype: float32
    arguments:
      - x
      - y
      - size_t product_before(dims, axis)
      - size_t size_at(dims, axis)
      - size_t product_after(dims, axis)
      - float epsilon
