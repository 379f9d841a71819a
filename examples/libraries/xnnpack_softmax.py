"""XNNPACK's softmax, which may read 16 bytes past its input. On Debian: apt install libxnnpack0"""

from ctypes import CDLL, byref, c_size_t, c_void_p

import opgauge

xnn = CDLL("libXNNPACK.so.0")
assert xnn.xnn_initialize(None) == 0


@opgauge.implements(
    "softmax", where="T == 'float32' and axis in [-1, rank(dims) - 1]", layouts="contiguous", reads_past=16
)
def softmax(x, *, axis, out):
    operator = c_void_p()
    n = c_size_t(x.shape[-1])
    assert xnn.xnn_create_softmax_nc_f32(n, n, n, 0, byref(operator)) == 0
    assert xnn.xnn_setup_softmax_nc_f32(operator, c_size_t(x.size // n.value), x.ctypes, out.ctypes, None) == 0
    assert xnn.xnn_run_operator(operator, None) == 0
    xnn.xnn_delete_operator(operator)
