import numpy as np


def row_max(x):
    return np.max(x, axis=-1)


def near_ties(rng, shape, dtype, *, spread=1e-6):
    """An input distribution: values that differ only in their last few bits."""
    return 1 + spread * rng.random(shape)
