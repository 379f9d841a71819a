format: 1
op: rope
summary: >
  Rotary position embedding, as in ONNX's RotaryEmbedding and ggml. Pair j of the first `rotary` components of each head
  turns by position·base^(−2j / rotary), and the other components are copied. The pair is (2j, 2j + 1) if `interleaved`,
  and else (j, j + rotary / 2). The angle may be computed in float32. At `standard`, a 16-bit kernel may round
  the sines and cosines to its type.
reference: opgauge_numpy.rope:rope
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
sizes:
  h: {max: 128}
  d: {multiple_of: 2, max: 512}
inputs:
  x:         {dtype: T, shape: [t, h, d]}
  positions: {dtype: int32, shape: [t], index: 2**31}
attributes:
  base:        {type: float, default: 1e4, vary: [100, 5e5, 1e6]}
  rotary:      {type: int, default: d, vary: [2, 8]}
  interleaved: {type: bool, default: false}
outputs:
  y: {dtype: T, shape: [t, h, d], tolerance: {ulp: 0.5, slack: 1}}
refusals:
  rotary: {invalid: rotary % 2 or not 0 <= rotary <= d, why: "`rotary` must be even, and at most d."}
  base: {invalid: not is_positive_normal(base), why: The base must be a positive number.}

# Positions are small here, since the error that an angle may have grows with them.
defaults: {t: 5, h: 3, d: 24, positions: {indices: {below: 200}}}
cases:
  tails: {along: [d, t, h], turns: interleaved}
  thresholds: {along: t, h: 1, d: 4, turns: interleaved}
  empty: {along: t}
  hard_data: {turns: interleaved}
  one_nan:
  each_parameter:
  partial:
    why: Some models turn only a part of each head. Its frequencies and its pairs then follow from `rotary`, not from d.
    each: [{d: 80, rotary: [20, 32]}, {d: 128, rotary: [32, 64, 126]}, {d: 256, rotary: 64}, {d: 6, rotary: 2}]
  other_base:
    why: The kernels for the usual head sizes may keep a table of frequencies, which must follow the base.
    d: [64, 128, 256]
    base: 1e6
  far:
    why: >
      A position needs more than 16 bits, and passes the end of a table. A fast sine is wrong on a large angle, which shows
      in the first pair.
    t: 67
    h: 2
    d: [64, 128]
    base: [1e4, 5e5]
    positions: {indices: {below: [2049, 8193, 131072, 1048576]}}
    turns: [d, base]
  decode:
    why: One token, or a few, have a kernel of their own, and the farthest positions.
    t: [1, 4]
    d: 128
    rotary: [128, 64]
    positions: {integers: {low: 66000, high: 200000}}
    turns: t
  in_order:
    why: A prompt's positions rise from 0 or from a cache's length, and those of a batch may be equal.
    t: 64
    positions: [{ramp: {start: 0, stop: 63}}, {ramp: {start: 4000, stop: 4063}}, {values: {of: [7]}}]
    turns: interleaved
  backward:
    why: Shifting a cache turns its keys back.
    positions: {integers: {low: -4096, high: -1}}
  extreme: {use: extreme_data, suite: extreme}
  mixed_paths:
    why: A fast kernel is chosen by several of these at once, so the values that models use take turns with each other.
    d: [64, 80, 96, 128, 256]
    t: [1, 8, 33]
    h: [1, 8]
    rotary: [d, d, d // 2, 16]
    base: [1e4, 5e5, 1e6]
    positions: {indices: {below: [200, 5000, 131072]}}
    turns: [h, rotary, base, positions]

benchmarks:
  prefill: {x: [512, 32, 128], positions: {ramp: {start: 0, stop: 511}}}
  decode: {x: [8, 32, 128], positions: {indices: {below: 8192}}, interleaved: false}
