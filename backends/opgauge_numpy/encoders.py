"""A plain encoder for each block format, and the check that lets a kernel choose other scales and codes.

Each scales a block by its extremes, and takes the nearest codes. An encoder that searches for its scales does better.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opgauge import BLOCK_FORMATS, DTYPES, Array, Mismatch, Reference, float_format, round_to


def _as_scale(values: Array, dtype: str) -> Array:
    format = float_format(DTYPES[dtype])
    return round_to(np.clip(values, format.lowest, format.largest), DTYPES[dtype])


def _steps(x: Array, scales: Array) -> Array:
    """Each run of x in units of its scale, or 0 where that is 0."""
    scales = scales.astype(np.float64)[..., None]
    return np.asarray(np.divide(x, scales, out=np.zeros(x.shape), where=scales != 0))


def _codes(x: Array, scales: Array, low: int, high: int) -> Array:
    return np.asarray(np.clip(np.rint(_steps(x, scales)), low, high).astype(np.int16))


def _float4(x: Array, scales: Array) -> Array:
    return round_to(np.clip(_steps(x, scales), -6, 6), DTYPES["float4_e2m1fn"]).view(np.uint8)


def _extreme(x: Array) -> Array:
    """The value of largest magnitude in each run, with its sign."""
    return np.take_along_axis(x, np.abs(x).argmax(-1)[..., None], -1)[..., 0]


def _parts(x: Array, size: int) -> Array:
    return x.reshape(len(x), x.shape[1] // size, size)


def _packed(codes: Array, run: int, bits: int) -> Array:
    """Each `run` bytes take `run` codes in their lowest bits, the next `run` codes in the bits above, and so on."""
    count = int(np.prod(codes.shape[1:])) * bits // 8
    runs = codes.reshape(len(codes), count // run, 8 // bits, run)
    return np.asarray((runs << np.arange(0, 8, bits)[:, None]).sum(2).reshape(len(codes), count))


def _q8_0(x: Array) -> dict[str, Array]:
    scale = _as_scale(np.abs(x).max(1) / 127, "float16")
    return {"scale": scale, "codes": _codes(x, scale, -127, 127)}


def _q4_0(x: Array) -> dict[str, Array]:
    """The extreme gets the code −8, which has no positive twin."""
    scale = _as_scale(_extreme(x) / -8, "float16")
    return {"scale": scale, "codes": _packed(_codes(x, scale, -8, 7) + 8, 16, 4)}


def _q4_k(x: Array) -> dict[str, Array]:
    parts = _parts(x, 32)
    offsets = -parts.min(2, initial=0)
    scales = (parts.max(2) + offsets) / 15
    scale, offset = (_as_scale(each.max(1) / 63, "float16") for each in (scales, offsets))
    of_scale = _codes(scales, scale, 0, 63)
    of_offset = _codes(offsets, offset, 0, 63)
    lifted = parts + (of_offset * offset.astype(np.float64)[:, None])[..., None]
    codes = _codes(lifted, of_scale * scale.astype(np.float64)[:, None], 0, 15)
    first = [each[:, :4] | (each[:, 4:] >> 4 << 6) for each in (of_scale, of_offset)]
    shared = (of_scale[:, 4:] & 15) | ((of_offset[:, 4:] & 15) << 4)
    return {"scale": scale, "offset": offset, "factors": np.hstack([*first, shared]), "codes": _packed(codes, 32, 4)}


def _q6_k(x: Array) -> dict[str, Array]:
    parts = _parts(x, 16)
    scales = _extreme(parts) / -32
    scale = _as_scale(_extreme(scales) / -128, "float16")
    factors = _codes(scales, scale, -128, 127)
    codes = _codes(parts, factors * scale.astype(np.float64)[:, None], -32, 31) + 32
    return {"low": _packed(codes & 15, 64, 4), "high": _packed(codes >> 4, 32, 2), "factors": factors, "scale": scale}


def _mxfp4(x: Array) -> dict[str, Array]:
    """OCP's rule: the largest magnitude lands between 4 and 8, and is cut off at 6."""
    scale = _as_scale(np.exp2(np.floor(np.log2(np.abs(x).max(1))) - 2), "float8_e8m0fnu")
    return {"scale": scale, "codes": _packed(_float4(x, scale), 16, 4)}


def _nvfp4(x: Array) -> dict[str, Array]:
    parts = _parts(x, 16)
    scales = _as_scale(np.abs(parts).max(2) / 6, "float8_e4m3fn")
    return {"unsigned_scales": scales, "codes": _packed(_float4(parts, scales), 8, 4)}


class _Encoder(NamedTuple):
    fields: Callable[[Array], dict[str, Array]]  # of a record for each row
    half_step: float  # half the widest gap between codes, as a share of a block's largest magnitude
    finest: float  # how far a value moves if its scale is off by half the smallest step of the scale's type
    has_zero: bool = True  # whether some code is 0 under every scale


_ENCODERS = {
    "q8_0": _Encoder(_q8_0, 1 / 254, 127 * 2.0**-25),
    "q4_0": _Encoder(_q4_0, 1 / 14, 8 * 2.0**-25),
    "q4_k": _Encoder(_q4_k, 1 / 15, 16 * 63 * 2.0**-25, has_zero=False),
    "q6_k": _Encoder(_q6_k, 1 / 62, 32 * 128 * 2.0**-25),
    # A scale that is rounded up puts the largest magnitude at 3, where float4's steps are 1. The smallest scale is a
    # float32 subnormal, so its block may be flushed.
    "mxfp4": _Encoder(_mxfp4, 1 / 6, 8 * 2.0**-127),
    "nvfp4": _Encoder(_nvfp4, 1 / 6, 6 * 2.0**-10),
}


def quantize_blocks(x: Array, *, format: str) -> Array:
    layout = BLOCK_FORMATS[format]
    rows = x.reshape(-1, layout.size).astype(np.float64)
    records = np.zeros(len(rows), layout.record)
    for name, values in _ENCODERS[format].fields(rows).items():
        records[name] = values
    return records.view(np.uint8).reshape(len(x), x.shape[1] // layout.size * layout.record.itemsize)


def check_distortion(got: Sequence[Array], expected: Sequence[Reference], x: Array, *, format: str) -> Reference:
    """No block may be farther from x, in the L2 norm, than if plain rounding had gone badly for each of its values.

    That costs a value half a step, or all of itself if that is less, and a subnormal scale may be rounded coarsely.
    It may also cost what it costs the plain encoder, which cuts some values off. One more half step covers a block of
    few values.
    """
    layout, encoder = BLOCK_FORMATS[format], _ENCODERS[format]
    decoded = layout.decode(got[0])
    original, theirs, plain = (a.reshape(-1, layout.size) for a in (x, decoded, layout.decode(expected[0].value)))
    sizes = np.abs(original)
    largest = sizes.max(1, keepdims=True)
    by_code = np.minimum(encoder.half_step * largest, sizes if encoder.has_zero else np.inf)
    worst = by_code + np.fmin(encoder.finest / largest, 1) * (sizes + by_code)
    worst = np.maximum(worst, np.abs(plain - original))
    allowed = np.hypot(np.linalg.norm(worst, axis=1), encoder.half_step * largest[:, 0])
    errors = np.linalg.norm(theirs - original, axis=1)
    if (wrong := np.flatnonzero(~(errors <= allowed))).size:
        first = wrong[0]
        row, block = divmod(first, x.shape[1] // layout.size)
        raise Mismatch(
            f"block {block} of row {row}, with magnitudes up to {sizes[first].max():.3g}, decodes with an L2 error of "
            f"{errors[first]:.3g}; the plain encoder's is {np.linalg.norm(plain[first] - original[first]):.3g}, and "
            f"{allowed[first]:.3g} is allowed; {wrong.size} of {errors.size} blocks are too far off"
        )
    reach = allowed.repeat(layout.size).reshape(x.shape)
    return Reference(x, low=x - reach, high=x + reach, decoded=decoded)
