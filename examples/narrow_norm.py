import numpy as np

import opgauge


@opgauge.implements("layer_norm", where="T == 'float32' and n % 8 == 0", outputs=["y"])
def my_norm(x, scale, bias, *, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    y = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + np.float32(epsilon))
    if scale is not None:
        y *= scale
    if bias is not None:
        y += bias
    return y
