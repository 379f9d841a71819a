# On Debian: apt install clang-19 lld-19 libc6-dev-riscv64-cross libgcc-12-dev-riscv64-cross qemu-user
format: 1
source: exp_rvv.c
compiler: [clang-19, --target=riscv64-linux-gnu, -march=rv64gcv]
link_flags: [-fuse-ld=lld]
runner: [qemu-riscv64, -L, /usr/riscv64-linux-gnu, -cpu, "rv64,v=true,vext_spec=v1.0,vlen=128"]
kernels:
  exp: {symbol: exp_rvv, dtype: float32, arguments: [x, y, size_t product(dims)]}
