"""The arithmetic of tensor cores, approximate instructions and ggml, in NumPy, as their makers describe it."""

import numpy as np
from parts import F32

F16 = np.float16
LOG2_E = F32(1.44269504)


def keep_bits(x, fraction, rounded=True):
    """float32 values with so many bits of fraction: the nearest, or else those toward zero."""
    x = np.asarray(x, F32)
    step = np.uint32(1 << 23 - fraction)
    bits = x.view(np.uint32) + (step >> 1 if rounded else np.uint32(0))
    return np.where(np.isfinite(x), (bits & ~(step - np.uint32(1))).view(F32), x)


def toward_zero(wide, dtype=F32):
    near = wide.astype(dtype)
    too_far = (abs(near.astype(wide.dtype)) > abs(wide)) & np.isfinite(near)
    return (near.view(f"u{near.itemsize}") - too_far).view(dtype)


def tensor_core(pairs, depth=16, accumulate=toward_zero):
    """The sum of some matrix products. Each instruction adds `depth` exact products, and then truncates."""
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in pairs]
    total = pairs[0][0][..., :0] @ pairs[0][1][..., :0, :]
    for first in range(0, pairs[0][0].shape[-1], depth):
        for a, b in pairs:
            total = accumulate(total + a[..., first : first + depth] @ b[..., first : first + depth, :])
    return total.astype(F32)


def tf32_parts(x, rounded=True):
    """The part that TF32 holds and what is left, which is 0 for an infinity."""
    big = keep_bits(x, 10, rounded)
    return big, keep_bits(np.where(np.isfinite(x), x.astype(F32) - big, F32(0)), 10, rounded)


def three_tf32_pairs(a, b, rounded=True):
    """The small products come first. They leave infinities to the large one."""
    a_big, a_small = tf32_parts(a, rounded)
    b_big, b_small = tf32_parts(b, rounded)
    a_finite, b_finite = (np.where(np.isfinite(big), big, F32(0)) for big in (a_big, b_big))
    return [(a_small, b_finite), (a_finite, b_small), (a_big, b_big)]


def estimate(function, x, bits):
    """A table's answer: the function's value, with a relative error up to 2^−bits that the argument fixes."""
    x = np.asarray(x, F32)
    scrambled = (x.view(np.uint32) * np.uint32(2654435761)).view(np.int32) * 2.0**-31
    return (function(x.astype(np.float64)) * (1 + scrambled * 2.0**-bits)).astype(F32)


def flushed(x):
    return np.where(abs(x) < np.finfo(F32).tiny, x * F32(0), x)


def tanh_approx(x):
    """PTX's tanh.approx.f32 has a relative error up to 2^−11, and reaches ±1."""
    return np.where(abs(x) > 9, np.sign(x), np.clip(estimate(np.tanh, x, 11), -1, 1))


def fast_exp(x):
    """CUDA's __expf is ex2.approx of a rounded product."""
    return flushed(estimate(np.exp2, x * LOG2_E, 22.5))


def fast_log(x):
    """CUDA's __logf has an absolute error up to 2^−21.41 near 1."""
    return np.log(x) + (estimate(np.ones_like, x, 11) - 1) * F32(2**-10.5)


def rsqrt_estimate(x):
    """x86's rsqrtps and rcpps have a relative error up to 1.5 × 2^−12."""
    return estimate(lambda x: 1 / np.sqrt(x), x, 11.42)


def reciprocal_estimate(x):
    return estimate(np.reciprocal, x, 11.42)


def refined_rsqrt(x):
    guess = rsqrt_estimate(x)
    return np.where(np.isfinite(guess) & (guess != 0), guess * (F32(1.5) - F32(0.5) * x * guess * guess), guess)


def float16_table(function, x):
    """ggml looks up an argument rounded to float16, and its entries are float16 too."""
    return function(x.astype(F16).astype(F32)).astype(F16).astype(F32)


def in_blocks(x, block):
    padded = np.zeros((*x.shape[:-1], -(-x.shape[-1] // block) * block), F32)
    padded[..., : x.shape[-1]] = x
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block)


def through_codes(x, block, scale_type=F32, top=127, rounding=np.rint):
    """Rows as they read back from blocks of codes with a scale each. q8_0 has 32 and float16; q8_K 256 and float32."""
    blocks = in_blocks(x, block)
    scales = abs(blocks).max(-1, keepdims=True) / F32(top)
    codes = rounding(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0))
    values = codes * scales.astype(scale_type).astype(F32)
    return values.reshape(*x.shape[:-1], blocks.shape[-2] * block)[..., : x.shape[-1]]
