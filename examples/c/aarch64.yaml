# The first example, built for 64-bit ARM and run in an emulator. On Debian: apt install gcc-aarch64-linux-gnu qemu-user
format: 1
source: normalize.c
compiler: [aarch64-linux-gnu-gcc]
runner: [qemu-aarch64, -L, /usr/aarch64-linux-gnu]
kernels:
  l2_normalize:
    symbol: l2_normalize
    dtype: float32
    arguments:
      - x
      - y
      - size_t product_before(dims, axis)
      - size_t size_at(dims, axis)
      - size_t product_after(dims, axis)
      - float epsilon
