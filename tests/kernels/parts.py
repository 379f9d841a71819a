"""Ordinary float32 kernels with replaceable parts. `right.py` swaps in sound parts, and `wrong.py` faulty ones."""

import math

import ml_dtypes
import numpy as np
import scipy  # which loads `special` only for the kernels that use it

F32, BF16 = np.float32, ml_dtypes.bfloat16
LARGEST = np.finfo(F32).max


def pairwise(terms):
    return np.ascontiguousarray(terms).sum(-1)


def serial(terms):
    return np.cumsum(terms, -1)[..., -1] if terms.shape[-1] else pairwise(terms)


def backwards(terms):
    return serial(terms[..., ::-1])


def in_lanes(terms, lanes=16):
    padded = np.zeros((*terms.shape[:-1], -(-terms.shape[-1] // lanes) * lanes), terms.dtype)
    padded[..., : terms.shape[-1]] = terms
    return padded.reshape(*terms.shape[:-1], padded.shape[-1] // lanes, lanes).swapaxes(-1, -2)


def lane_sums(terms):
    return pairwise(serial(in_lanes(terms)))


def tf32(x):
    return ((x.astype(F32).view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(F32)


def chop_to_bfloat16(x):
    return (np.asarray(x, F32).view(np.uint32) >> 16).astype(np.uint16).view(BF16)


def two_pass(x, total=pairwise):
    n = x.dtype.type(x.shape[-1])
    mean = total(x) / n
    return mean, total(np.square(x - mean[..., None])) / n


def layer_norm(x, scale, bias, epsilon, moments=two_pass, work=F32, normalize=None, narrow=None):
    wide = x.astype(work)
    mean, variance = (np.asarray(moment, work) for moment in moments(wide))
    normalize = normalize or (lambda x, mean, variance: (x - mean) / np.sqrt(variance + work(epsilon)))
    y = normalize(wide, mean[..., None], variance[..., None])
    y = y if scale is None else y * scale.astype(work)
    y = y if bias is None else y + bias.astype(work)
    return narrow(y) if narrow else y.astype(x.dtype), mean.astype(F32), variance.astype(F32)


def l2_normalize(x, axis, epsilon, total=pairwise, work=F32, divide=None):
    rows = np.moveaxis(x, axis, -1).astype(work)
    divide = divide or (lambda x, squares: x / np.sqrt(squares + work(epsilon)))
    return np.moveaxis(divide(rows, np.asarray(total(rows * rows))[..., None]), -1, axis).astype(x.dtype)


def x_log_ratio(x, mean):
    return np.where(x == 0, 0, x * np.log(x / mean))


METRICS = {
    "inner_product": lambda a, b, p, total: total(a * b),
    "l1": lambda a, b, p, total: total(abs(a - b)),
    "l2": lambda a, b, p, total: total((a - b) ** 2),
    "lp": lambda a, b, p, total: total(abs(a - b) ** a.dtype.type(p)),
    "linf": lambda a, b, p, total: abs(a - b).max(-1, initial=0),
    "canberra": lambda a, b, p, total: total(np.where((a == 0) & (b == 0), 0, abs(a - b) / (abs(a) + abs(b)))),
    "bray_curtis": lambda a, b, p, total: total(abs(a - b)) / total(abs(a + b)),
    "jensen_shannon": lambda a, b, p, total: total(x_log_ratio(a, (a + b) / 2) + x_log_ratio(b, (a + b) / 2)) / 2,
}


def distances(queries, vectors, metric, p=None, total=pairwise, work=F32, **replaced):
    a, b = queries.astype(work)[:, None], vectors.astype(work)[None]
    return (METRICS | replaced)[metric](a, b, p, total).astype(F32)


def expanded_l2(a, b, p, total):
    return np.maximum(total(a * a) + total(b * b) - 2 * total(a * b), 0)


def stable_order(keys):
    return np.argsort(keys, axis=1, kind="stable")


def select(scores, k, metric, order=stable_order):
    sign = F32(-1 if metric == "inner_product" else 1)
    best = order(sign * scores)[:, :k]
    values, indices = np.full((len(scores), k), sign * LARGEST), np.full((len(scores), k), -1, np.int64)
    values[:, : best.shape[1]], indices[:, : best.shape[1]] = np.take_along_axis(scores, best, 1), best
    return values, indices


def tiled_search(scores, k, metric, tile, shift=lambda found, start: np.where(found < 0, -1, found + start), keep=None):
    starts = range(0, max(scores.shape[1], 1), tile)
    tiles = [select(scores[:, start : start + tile], keep or k, metric) for start in starts]
    found = np.hstack([shift(indices, start) for (_, indices), start in zip(tiles, starts, strict=True)])
    values, places = select(np.hstack([values for values, _ in tiles]), k, metric)
    return values, np.where(places < 0, -1, np.take_along_axis(found, places, 1))


def knuth(a, b):
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def sum2_parts(x, add=knuth):
    """The running sum along the last axis, and the sum of its errors."""
    sums = np.cumsum(np.concatenate([np.zeros((*x.shape[:-1], 1), x.dtype), x], -1), -1)
    return sums[..., -1], serial(add(sums[..., :-1], x)[1])


def pack(x, widen=lambda x: x.view(f"u{x.itemsize}").astype(np.uint32), fill=0, order=-1):
    lanes = 4 // x.itemsize
    words = -(-x.shape[-1] // lanes)
    padded = np.full((*x.shape[:-1], words * lanes), fill, np.uint32)
    padded[..., : x.shape[-1]] = widen(x)
    shifts = np.arange(0, 32, 32 // lanes, dtype=np.uint32)[::order]
    return np.bitwise_or.reduce(padded.reshape(*x.shape[:-1], words, lanes) << shifts, axis=-1)


def to_bf16(x):
    return np.asarray(x, F32).astype(BF16).astype(F32)


def dequantize(packed, bits, range_min, range_max, mode, transpose_output, **parts):
    if mode != "MIN_COMBINED" or bits not in (8, 16) or packed.dtype != np.uint32:
        raise ValueError("unsupported mode, width or type")
    shifts = np.arange(32 - bits, -1, -bits, dtype=np.uint32)
    codes = ((packed[..., None] >> shifts) & (2**bits - 1)).reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))
    code, product, last = (parts.get(name, to_bf16) for name in ("code", "product", "last"))
    low = to_bf16(range_min)
    step = to_bf16(to_bf16(to_bf16(range_max) - low) / to_bf16(2**bits - 1))
    y = last(product(code(codes) * step) + low).astype(BF16)
    return parts.get("transpose", np.transpose)(y) if transpose_output else y


def is_normal(value):
    return np.finfo(F32).tiny <= value < np.inf


def check_quantization(x, q, valid_scale=is_normal):
    if not (x.shape[1] and valid_scale(q["input_scale"]) and valid_scale(q["output_scale"])):
        raise ValueError("bad channels or scale")
    if q["output_min"] >= q["output_max"]:
        raise ValueError("empty output range")


def table(function, q, rounding=np.rint, work=F32, divide=False):
    real = (np.arange(256) - q["input_zero_point"]).astype(work) * work(q["input_scale"])
    steps = function(real) / work(q["output_scale"]) if divide else function(real) * (1 / work(q["output_scale"]))
    return np.clip(rounding(steps) + q["output_zero_point"], q["output_min"], q["output_max"]).astype(np.uint8)


def logistic(real):
    return 1 / (1 + np.exp(-real))


def sigmoid_table(x, q, function=logistic, **options):
    check_quantization(x, q)
    return table(function, q, **options)


def leaky_table(x, q, **options):
    slope = q["negative_slope"]
    if not (is_normal(slope) and slope <= 1):
        raise ValueError("bad slope")
    check_quantization(x, q)
    return table(lambda real: np.where(real < 0, real * real.dtype.type(slope), real), q, **options)


def in_float32(function, x):
    return np.asarray(function(x.astype(F32))).astype(x.dtype)


def rms_norm(x, scale, epsilon, total=pairwise, work=F32):
    wide = x.astype(work)
    mean_square = total(wide * wide).astype(F32) / F32(x.shape[-1])
    return (wide / np.sqrt(mean_square + F32(epsilon))[..., None] * scale.astype(F32)).astype(x.dtype)


def along(function, x, axis):
    """A function of float32 rows, on any axis and type."""
    return in_float32(lambda wide: function(wide.swapaxes(axis, -1)).swapaxes(axis, -1), x)


def shifted(rows):
    return rows - rows.max(-1, keepdims=True)


def normalized(terms, total=pairwise):
    return terms / total(terms)[..., None].astype(F32)


def online(rows, start=-np.inf, guarded=True, rescaled=True):
    """The maximum and the sum in one pass over blocks, as attention kernels have it."""
    top, total = np.full(rows.shape[:-1], start, F32), np.zeros(rows.shape[:-1], F32)
    size = max(16, rows.shape[-1] // 64)
    for first in range(0, rows.shape[-1], size):
        block = rows[..., first : first + size]
        new = np.maximum(top, block.max(-1))
        shift = np.where(guarded & (new == -np.inf), F32(0), new)
        total = total * (np.exp(top - shift) if rescaled else 1) + np.exp(block - shift[..., None]).sum(-1)
        top = new
    return rows - top[..., None], total[..., None]


def exp_by_polynomial(x, degree=6, low=-104, high=89):
    x = np.clip(x, F32(low), F32(high))
    n = np.rint(x * F32(1.44269504))
    r = (x - n * F32(0.693145751953125)) - n * F32(1.42860677e-6)
    terms = np.polyval([F32(1 / math.factorial(i)) for i in range(degree, -1, -1)], r).astype(F32)
    return np.ldexp(terms, np.nan_to_num(n).astype(np.int32))


def gelu(x, approximate, cube=0.044715, erfc=lambda z: scipy.special.erfc(z)):
    def formula(x):
        if approximate == "tanh":
            return F32(0.5) * x * (1 + np.tanh(F32(0.7978845608) * (x + F32(cube) * x * x * x)))
        return F32(0.5) * x * erfc(x * F32(-0.7071067812))

    return in_float32(formula, x)


def matmul_in_blocks(a, b, depth, narrow=F32):
    total = np.zeros((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), narrow)
    for first in range(0, a.shape[-1], depth):
        part = a[..., first : first + depth].astype(F32) @ b[..., first : first + depth, :].astype(F32)
        total = (total.astype(F32) + part).astype(narrow)
    return total.astype(a.dtype)


def matmul(a, b):
    return (a.astype(F32) @ b.astype(F32)).astype(a.dtype)
