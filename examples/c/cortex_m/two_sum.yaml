format: 1
source: two_sum.c
kernels:
  two_sum: {symbol: two_sum, arguments: [float a, float b, error], returns: float sum}
