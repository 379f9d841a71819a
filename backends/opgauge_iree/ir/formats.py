"""The 16-bit and 8-bit floats, as bit patterns.

The compiler drops intermediate bfloat16 roundings, and Vulkan leaves the rounding of float16 to the driver.
Integer steps are exact everywhere.
"""

from dataclasses import dataclass

from opgauge_iree.ir.functions import is_nan
from opgauge_iree.ir.values import Value, minimum, select

NARROW_FLOATS = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16
_SMALLEST_NORMAL_HALF = (127 - 14) << 23


@dataclass(frozen=True)
class Formats:
    converts_float16: bool  # with instructions that round to nearest even
    has_short_nans: bool  # whose low 16 bits are 0, so that rounding can't carry out of them

    def round_to_bfloat16(self, x: Value) -> Value:
        """To nearest even, still as a float32."""
        bits = x.bitcast("i32")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return (rounded if self.has_short_nans else select(is_nan(x), 0x7FC00000, rounded)).bitcast("f32")

    def widen(self, stored: Value, dtype: str) -> Value:
        if dtype == "bfloat16":
            return (stored.to("i32") << 16).bitcast("f32")
        if self.converts_float16:
            return stored.bitcast("f16").to("f32")
        bits = stored.to("i32") & 0xFFFF
        size = bits & 0x7FFF
        normal = select(size < 0x7C00, (size << 13) + _REBIAS, (size << 13) + 2 * _REBIAS)
        subnormal = (size.to("f32") * 2.0**-24).bitcast("i32")
        return (select(size < 0x400, subnormal, normal) | ((bits ^ size) << 16)).bitcast("f32")

    def widen_float8(self, stored: Value, dtype: str) -> Value:
        """By way of float16. e5m2 is its upper half, and the bits of e4m3fn mean 2^−8 of their value there."""
        bits = stored.to("i16", signed=True)
        if dtype == "float8_e5m2":
            return self.widen(bits << 8, "float16")
        return self.widen(select((bits & 0x7F).equals(0x7F), 0x7E00, (bits << 7) & 0xBF80), "float16") * 2.0**8

    def narrow(self, x: Value, dtype: str) -> Value:
        if dtype == "bfloat16":
            return (self.round_to_bfloat16(x).bitcast("i32") >> 16).to("i16")
        if self.converts_float16:
            return x.to("f16").bitcast("i16")
        bits = x.bitcast("i32")
        size = bits & 0x7FFFFFFF
        normal = minimum((size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
        # Beside 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
        subnormal = (size.bitcast("f32") + 0.5).bitcast("i32") - 0x3F000000
        finite = select(size < _SMALLEST_NORMAL_HALF, subnormal, normal)
        return (select(is_nan(x), 0x7E00, finite) | ((bits ^ size) >> 16)).to("i16")
