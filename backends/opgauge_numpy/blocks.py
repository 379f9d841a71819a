"""Weights in block formats: decoding them, and multiplying by them."""

import numpy as np

import opgauge
from opgauge import BLOCK_FORMATS, DTYPES, Array, Precision, Reference
from opgauge_numpy import FLUSH, rounding_to
from opgauge_numpy.matmul import product

_SUMMED = 32  # values of x that share a sum in ggml's products


def dequantize_blocks(blocks: Array, *, format: str) -> Array:
    return BLOCK_FORMATS[format].decode(blocks)


def _largest_in_blocks(w: Array, format: str) -> Array:
    size = BLOCK_FORMATS[format].size
    return np.asarray(np.abs(w).reshape(len(w), w.shape[1] // size, size).max(-1))


def _decoded_first(x: Array, blocks: Array, *, format: str) -> Array:
    return np.asarray(x @ BLOCK_FORMATS[format].decode(blocks).T)


def _offsets_apart(x: Array, blocks: Array, *, format: str) -> Array:
    """A kernel may multiply by unsigned codes, and take off each block's offset times its sum of x afterwards.

    An offset is about as large as the block's largest weight. It cancels within the block, so here its sign
    alternates.
    """
    w = BLOCK_FORMATS[format].decode(blocks)
    largest = _largest_in_blocks(w, format)
    offsets = (largest * (-1.0) ** np.arange(largest.shape[1])).repeat(BLOCK_FORMATS[format].size, 1)
    return np.asarray(x @ (w + offsets).T - x @ offsets.T)


@opgauge.formulas(accurate=_decoded_first, also=_offsets_apart)
def quantized_matmul(x: Array, blocks: Array, *, format: str, precision: Precision) -> Reference:
    """An inner product, with 3 more roundings for the scales. A weight that is split into a code's part and an offset
    counts with both. Together they are at most 5 times the largest weight of a block that uses its range of codes.

    At `int8`, the sum that meets an offset may be held in float16, as ggml's `q8_1` has it, and so may x's scale.
    """
    w = BLOCK_FORMATS[format].decode(blocks)
    m, k = x.shape
    size = BLOCK_FORMATS[format].size
    largest = _largest_in_blocks(w, format)
    magnitude = product(np.abs(x).reshape(m, k // size, size).sum(-1), 5 * largest.T)
    leeway = None
    if "int8" in precision and format in ("q4_0", "q4_k"):
        sums = np.abs(x.reshape(m, k // _SUMMED, _SUMMED).sum(-1)).reshape(m, k // size, size // _SUMMED).sum(-1)
        leeway = product(2 * np.minimum(rounding_to(DTYPES["float16"], sums), sums), largest.T)
    return Reference(product(x, w.T), (k + 4) * magnitude + 2 * k * FLUSH, leeway=leeway)
