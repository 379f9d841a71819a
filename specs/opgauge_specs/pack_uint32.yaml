format: 1
op: pack_uint32
summary: >
  Packs each row into 32-bit words of 4 or 2 lanes. The first element takes the most significant bits, missing
  lanes are 0, and signed values are stored as their bit pattern. After XLA's `hlo/builder/lib/quantize.h`,
  without its sign extension.
reference: opgauge_numpy.quantize:pack_uint32

dtypes: {T: [uint8, int8, uint16, int16]}
inputs:
  x: {dtype: T, shape: [..., n]}
outputs:
  packed: {dtype: uint32, shape: [..., ceil(n * width(T) / 32)], tolerance: exact}

defaults: {batch: 3, n: 37}
cases:
  tails: {along: n}
  row_tails: {use: tails, along: batch, n: 6}
  thresholds: {along: [n, batch], batch: 2, n: 3}
  empty: {along: batch}
  ranks: {n: [7, 8]}
  extremes:
    why: A negative value must not spread its sign into the lanes before it.
    x: extremes
  every_code: {batch: 1, n: 65536, x: every_code}
  large: {each: [{batch: 515, n: 1031}]}

benchmarks:
  large: {x: [4096, 4096], T: [uint8, uint16]}
