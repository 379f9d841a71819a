# Real faults only. Relative L2 leaves out what isn't finite, so its ceiling holds the rest of an output.
format: 1
failures:
  - reason: nn.standardize computes the variance in one pass. It cancels entirely when the mean dwarfs the spread.
    cases:
      - layer_norm/offset/*/x.mean:10000/*
      - layer_norm/hard_data/*/data:offset/*
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 1000}
    sometimes: true  # 16-bit inputs may round to a row that is constant
  - reason: The same one-pass variance cancels where the spread is one step of a 16-bit type.
    cases: layer_norm/narrow_offset/float16
    kinds: [wrong]
    ceiling: {relative_l2: 100}
  - reason: The same one-pass variance loses 13 bits when the mean is 100 times the spread.
    cases:
      - layer_norm/offset/*/x.mean:100/*
      - layer_norm/large/*
      - layer_norm/long_offset/*
    kinds: [inexact]
    ceiling: {relative_l2: 0.004}
    sometimes: true  # a 16-bit output may hide it
  - reason: The same one-pass variance cancels in a short row whose few values happen to lie close together.
    cases:
      - layer_norm/*/n:?/*
      - layer_norm/thresholds/batch:*
    kinds: [wrong, inexact]
    ceiling: {relative_l2: 0.05}
    sometimes: true  # the seed must give such a row
  - reason: Squares are summed in float32 without rescaling, so they overflow or vanish.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - l2_normalize/extreme/*/data:overflowing/bfloat16
      - l2_normalize/extreme/epsilon:0/data:underflowing/float32
      - l2_normalize/extreme/epsilon:0/data:underflowing/bfloat16
      - rms_norm/extreme/data:overflowing/float32
      - rms_norm/extreme/data:overflowing/bfloat16
      - add_rms_norm/extreme/data:overflowing/float32
      - add_rms_norm/extreme/data:overflowing/bfloat16
      - layer_norm/extreme/data:overflowing/float32
      - layer_norm/extreme/data:overflowing/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
  - reason: Squares vanish where a case's further call has an epsilon of 0.
    cases:
      - l2_normalize/extreme/epsilon:1e-10/data:underflowing/float32
      - l2_normalize/extreme/epsilon:1e-10/data:underflowing/bfloat16
    kinds: [wrong]
    ceiling: {relative_l2: 1.001}
    sometimes: true  # the seed picks that epsilon
  - reason: A float32 sum of products that has overflowed loses its sign.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/bfloat16
      - matmul/extreme/data:overflowing/float32
      - matmul/extreme/data:overflowing/bfloat16
    kinds: [wrong]
