# The C library's own functions, which take one number and return one.
format: 1
system_library: libm.so.6
kernels:
  exp: {symbol: expf, arguments: [float x], returns: float y}
  tanh: {symbol: tanhf, arguments: [float x], returns: float y}
