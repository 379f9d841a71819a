format: 1
op: matmul
summary: >
  y = a·b, for matrices or stacks of them: ONNX's MatMul. The leading dimensions broadcast, and a vector is given as a
  matrix of one row or column. Sums are at least float32, so TF32 and float16 accumulators don't conform. Every case
  with leading dimensions is in the group `stacks`.
reference: opgauge_numpy.matmul:matmul
replaceable: true

dtypes: {T: [float32, float16, bfloat16]}
inputs:
  a: {dtype: T, shape: [...a_stack, m, k]}
  b: {dtype: T, shape: [...b_stack, k, n]}
outputs:
  y: {dtype: T, shape: ["...broadcast(a_stack, b_stack)", m, n], tolerance: {ulp: 0.5, slack: 1}}

defaults: {a_stack: [], b_stack: [], m: 7, k: 19, n: 11}
cases:
  tails: {along: [k, m, n]}
  row_tails: {use: tails, along: [n, k], m: [1, 2, 3], turns: [m, T]}
  thresholds: {along: [m, n, k], m: 2, n: 2, k: 2, turns: T}
  empty: {along: [m, n, k]}
  hard_data: {k: [5, 300], turns: k}
  one_nan: {turns: T}
  shared_zeros:
    why: A kernel that skips the zeros of one matrix loses the NaN in the other.
    each: [{a: {normal: {zeros: 0.9}}, b: {normal: {nan: inside}}}, {b: {normal: {zeros: 0.9}}, a: {normal: {nan: inside}}}]
    turns: T
  blocks:
    why: Full blocks, and partial ones, in every dimension at once; and the shapes that get kernels of their own.
    each: [{m: 67, k: 523, n: 133}, {m: 1, k: 523, n: 531}, {m: 5, k: 1031, n: 133}, {m: 267, k: 523, n: 1}]
  stacks:
    why: Each matrix must meet its own partner, also where one side is shared.
    each:
      - {a_stack: [[3], [2, 1, 3], [1]]}
      - {b_stack: [[3], [2, 3]]}
      - {a_stack: [[3], [1], [2, 1]], b_stack: [[3], [2, 1], [1, 1, 1]]}
      - {a_stack: 0, b_stack: [0, 1]}
      - {a_stack: 19, b_stack: 19}
      - {a_stack: 64, b_stack: 64, m: 9, k: 33, n: 37}
      - {a_stack: 3, b_stack: 3, m: [1, 70], k: 130, n: 260}
      - {a_stack: 66003, b_stack: 66003, m: 1, k: 2, n: 1}
    turns: T
  long:
    why: The bound grows with k, and would hide arithmetic as narrow as TF32, or partial sums kept in 16 bits.
    m: 16
    n: 24
    k: 4099
    gates: {y: {min_snr_bits: {float32: 18.7, float16: 12.3, bfloat16: 9.3}}}
  extreme: {use: extreme_data, suite: extreme}

automatic: {max_work: 2**30}  # The reference is a BLAS product.

flops: 2 * product(broadcast(a_stack, b_stack)) * m * k * n
benchmarks:
  square: {m: 1024, k: 1024, n: 1024, sample: {m: 16}}
  one_row: {m: 1, k: 2048, n: 2048}
  heads: {a: [32, 128, 64], b: [32, 64, 128], T: float32}
