# OpenBLAS's product of two matrices. On Debian: apt install libopenblas0-serial
format: 1
system_library: libopenblas.so.0
kernels:
  matmul:
    symbol: cblas_sgemm
    dtype: float32
    where: rank(a_stack) == 0 and rank(b_stack) == 0
    # 101 is CblasRowMajor and 111 is CblasNoTrans. BLAS wants a stride of at least 1, even for an empty matrix.
    arguments: [int 101, int 111, int 111, int m, int n, int k, float 1,
                a, "int max(a_stride, 1)", b, "int max(b_stride, 1)", float 0, y, "int max(y_stride, 1)"]
