# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: exp overflows too early.
    cases: exp/ends/*/x.low:88/x.high:89/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1e-5, wrong_share: 0.45}
  - reason: exp overflows too early, on data of many sizes.
    cases:
      - exp/hard_data/data:row_scales/float32
      - exp/hard_data/data:wide/float32
      - exp/whole_range/data:every_magnitude/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1e-5, wrong_share: 0.03}
    sometimes: true  # the seed must give an input near 88.5
  - reason: sigmoid gives NaN for most finite inputs beyond ±6e26.
    cases: sigmoid/whole_range/data:every_magnitude/float32
    kinds: [wrong]
    ceiling: {relative_l2: 1e-6, wrong_share: 0.16}
    sometimes: true  # only with AVX-512
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases: matmul/extreme/data:overflowing/float32
    kinds: [wrong]
