# XNNPACK's sigmoid, an operator that is created, run and deleted. On Debian 12: apt install libxnnpack0
format: 1
system_library: libXNNPACK.so.0
init: {symbol: xnn_initialize, arguments: [null], status: &codes {2: invalid, 4: unsupported}}
kernels:
  sigmoid:
    dtype: float32
    reads_past: 16
    create:
      - symbol: xnn_create_sigmoid_nc_f32
        arguments: [size_t 1, size_t 1, size_t 1, uint32_t 0, address_of handle]
        status: *codes
      - symbol: xnn_setup_sigmoid_nc_f32
        arguments: [handle, size_t product(dims), x, y, null]
        status: *codes
    symbol: xnn_run_operator
    arguments: [handle, null]
    status: *codes
    destroy: {symbol: xnn_delete_operator, arguments: [handle]}
