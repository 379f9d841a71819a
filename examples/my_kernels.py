"""A kernel file: functions named after operations. Both of these have a fault that ordinary tests miss."""

import numpy as np


def layer_norm(x, scale, bias, *, epsilon):
    wide = x.astype(np.float32)
    mean = wide.mean(axis=-1)
    variance = (wide * wide).mean(axis=-1) - mean * mean  # cancels when the mean is large
    y = (wide - mean[..., None]) / np.sqrt(variance[..., None] + np.float32(epsilon))
    if scale is not None:
        y *= scale.astype(np.float32)
    if bias is not None:
        y += bias.astype(np.float32)
    return y.astype(x.dtype), mean, variance


def l2_normalize(x, *, axis, epsilon):
    rows = np.moveaxis(x, axis, -1).astype(np.float32)
    y = rows / np.sqrt(np.float32(epsilon) + (rows * rows).sum(axis=-1, keepdims=True))
    n = y.shape[-1]
    if n > 16:
        y[..., n - n % 16 :] = rows[..., n - n % 16 :]  # the tail after the last whole vector isn't scaled
    return np.moveaxis(y, -1, axis).astype(x.dtype)
