"""Convolution in float32 and in int8, with replaceable parts."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from parts import F32


def zero_padded(x, padding, value=0):
    top, left, bottom, right = padding
    b, c, rows, columns = x.shape
    padded = np.full((b, c, top + rows + bottom, left + columns + right), value, x.dtype)
    padded[:, :, top : top + rows, left : left + columns] = x
    return padded


def im2col(windows, w, product=np.matmul):
    """The windows are [b, groups, per_group, kh, kw, pixels], and w is [groups, outputs, per_group, kh, kw]."""
    depth = np.prod(w.shape[2:])
    return product(w.reshape(*w.shape[:2], depth), windows.reshape(*windows.shape[:2], depth, windows.shape[-1]))


def tap_by_tap(windows, w, keep=np.asarray):
    total = 0
    for i, j in np.ndindex(w.shape[3:]):
        total = keep(total + w[..., i, j] @ windows[:, :, :, i, j])
    return total


def sums(x, w, *, stride, padding, dilation, groups, pad=zero_padded, contract=im2col, taps=None):
    """`taps` is the distance between a window's taps, where a fault makes it differ from the dilation."""
    if min(*stride, *dilation, groups, *w.shape[2:]) < 1 or min(padding) < 0 or len(w) % groups or x.shape[1] % groups:
        raise ValueError("bad geometry")
    padded = pad(x, padding)
    (b, _, rows, columns), (o, per_group, kh, kw) = padded.shape, w.shape
    out_rows = (rows - (kh - 1) * dilation[0] - 1) // stride[0] + 1
    out_columns = (columns - (kw - 1) * dilation[1] - 1) // stride[1] + 1
    if min(out_rows, out_columns) < 1:
        raise ValueError("the kernel is larger than the image")
    if taps:
        padded = zero_padded(padded, (0, 0, kh * taps[0], kw * taps[1]))
    down, across = taps or dilation
    windows = sliding_window_view(padded, ((kh - 1) * down + 1, (kw - 1) * across + 1), (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], ::down, ::across][:, :, :out_rows, :out_columns]
    windows = windows.transpose(0, 1, 4, 5, 2, 3).reshape(b, groups, per_group, kh, kw, out_rows * out_columns)
    return contract(windows, w.reshape(groups, o // groups, per_group, kh, kw)).reshape(b, o, out_rows, out_columns)


def conv2d(x, w, bias, add=np.add, **geometry):
    y = sums(x.astype(F32), w.astype(F32), **geometry)
    return (y if bias is None else add(y, bias.astype(F32)[:, None, None])).astype(x.dtype)


def half_up(values, bits):
    return values + (1 << bits >> 1) >> bits


def half_away(values, bits):
    return np.sign(values) * half_up(abs(values), bits)


def requantized(total, multiplier, shift, rounding, first=half_up, second=half_away):
    if rounding == "single":
        return first(total * multiplier, 31 - shift)
    return second(first((total << np.maximum(shift, 0)) * multiplier, 31), np.maximum(-shift, 0))


def conv2d_qs8(x, w, bias, multiplier, shift, *, rounding, requantize=requantized, work=np.float64, **others):
    """The sums are whole numbers that float64 holds exactly, and NumPy multiplies it far faster than integers."""
    names = "input_zero_point", "output_zero_point", "output_min", "output_max"
    codes = input_zero, output_zero, low, high = [others.pop(name) for name in names]
    if min(codes) < -128 or max(codes) > 127 or low > high:
        raise ValueError("bad zero point or limits")
    centre = others.pop("centre", np.subtract)
    total = sums(
        centre(x.astype(work), input_zero).transpose(0, 3, 1, 2), w.astype(work).transpose(0, 3, 1, 2), **others
    )
    total = total.transpose(0, 2, 3, 1) + (0 if bias is None else bias.astype(work))
    scaled = requantize(total.astype(np.int64), multiplier.astype(np.int64), shift.astype(np.int64), rounding)
    return np.clip(scaled + output_zero, low, high).astype(np.int8, order="C")
