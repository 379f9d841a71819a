import numpy as np
from numpy import asarray


def standardized(x):
    x = asarray(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def scales_of(blocks):
    return np.frombuffer(blocks[:, :2].tobytes(), np.float16).astype(np.float64)[:, None]


def from_q4_0(row):
    blocks = np.asarray(row).reshape(-1, 18)
    codes = np.concatenate([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], axis=1).astype(np.int32)
    return (scales_of(blocks) * (codes - 8)).ravel()


def from_q8_0(row):
    blocks = np.asarray(row).reshape(-1, 34)
    return (scales_of(blocks) * blocks[:, 2:].view(np.int8)).ravel()
