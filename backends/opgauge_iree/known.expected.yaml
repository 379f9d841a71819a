# The known limits of the IREE kernels, all in the extreme suite.
format: 1
failures:
  - reason: Squares are summed in float32 without rescaling, so they overflow above about 1e19.
    cases:
      - l2_normalize/extreme/*/data:overflowing/float32
      - l2_normalize/extreme/*/data:overflowing/bfloat16
      - layer_norm/extreme/data:overflowing/float32
      - layer_norm/extreme/data:overflowing/bfloat16
      - rms_norm/extreme/data:overflowing/float32
      - rms_norm/extreme/data:overflowing/bfloat16
    kinds: [wrong]
  - reason: Squares are summed in float32 without rescaling, so below about 1e-19 and with no epsilon the norm is 0.
    cases:
      - l2_normalize/extreme/epsilon:0/data:underflowing/float32
      - l2_normalize/extreme/epsilon:0/data:underflowing/bfloat16
    kinds: [wrong]
  - reason: A device that keeps subnormal inputs still loses their squares, so with no epsilon the norm is 0.
    cases:
      - l2_normalize/extreme/epsilon:0/data:subnormal/float32
      - l2_normalize/extreme/epsilon:0/data:subnormal/bfloat16
    kinds: [wrong]
    sometimes: true
  - reason: A float32 sum that has overflowed keeps the sign that it had then.
    cases:
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/float32
      - pairwise_distance/extreme/data:overflowing/metric:inner_product/bfloat16
      - matmul/extreme/data:overflowing/float32
      - matmul/extreme/data:overflowing/bfloat16
    kinds: [wrong]
  - reason: IREE's CPU runtime flushes float64 subnormals too, and the contract allows that only for float32.
    backend: iree-cpu*
    cases:
      - two_sum/extreme/data:subnormal/float64
      - two_sum/extreme/data:one_subnormal/float64
    kinds: [wrong, inexact]
