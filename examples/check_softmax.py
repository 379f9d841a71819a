import numpy as np

import opgauge


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def quick_softmax(x):  # It doesn't subtract the maximum, so exp can overflow.
    e = np.exp(x)
    return e / e.sum(-1, keepdims=True)


x = np.random.default_rng(0).standard_normal((8, 100), dtype=np.float32)
opgauge.check(quick_softmax, softmax, (x,))
