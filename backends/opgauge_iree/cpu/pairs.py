"""Instructions that multiply two pairs of 16-bit numbers in each lane, and add both products to a 32-bit sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.task import CpuStrip
from opgauge_iree.ir.control import Variable, branches
from opgauge_iree.ir.task import Strip, element_of
from opgauge_iree.ir.tile import INTEGER_PRODUCT, PRODUCT, Line, Matrix, Metric, Span, Values, read
from opgauge_iree.ir.values import Operand, Value, concatenate, constant, emit, intrinsic, minimum, select

_REGISTER = 16  # lanes of AVX-512
_PAIR_PRODUCTS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}  # by their words


def pair_products(isa: Isa, a: Value, b: Value) -> Value:
    """Each word holds two signed integers. Gives the sum of their products with those of the other word."""
    lanes = min(a.lanes, isa.register_bytes // 4)
    like = a.part(0, lanes)
    halves = ([side.part(at, lanes).bitcast("i16") for side in (a, b)] for at in range(0, a.lanes, lanes))
    return concatenate([intrinsic(_PAIR_PRODUCTS[lanes], *both, like=like) for both in halves])


@dataclass(frozen=True)
class Pairing:
    metric: Metric  # Its components are words that each hold a pair.
    narrow: Callable[[Value], Value]

    def words(self, matrix: Matrix, chunk: Span, along_lines: bool) -> Matrix:
        """The chunk's components in pairs, counted from 0. An odd last one is paired with 0."""
        element = element_of(self.metric.dtype)

        def along(number: Value) -> Line:
            line = matrix.line(number)

            def words_in(strip: Strip) -> Value:
                assert isinstance(strip, CpuStrip)
                start = chunk.start + 2 * strip.start
                words = Variable(constant(0, "i32", strip.lanes))
                for is_whole in branches(chunk.stop - start >= 2 * strip.lanes):
                    wide = CpuStrip(start, 2 * strip.lanes, None if is_whole else chunk.stop - start)
                    words.set(self.narrow(read(line, wide)).to("i16").bitcast("i32"))
                return words.bitcast(element)

            return words_in

        def across(number: Value) -> Line:
            first = chunk.start + 2 * number
            lines = [matrix.line(first), matrix.line(minimum(first + 1, chunk.stop - 1))]

            def words_in(strip: Strip) -> Value:
                low, high = (self.narrow(read(line, strip)) for line in lines)
                return ((low & 0xFFFF) | select(first + 1 < chunk.stop, high << 16, 0)).bitcast(element)

            return words_in

        return replace(matrix, line=along if along_lines else across)


def pairing(isa: Isa, metric: Metric, a: Matrix, b: Matrix) -> Pairing | None:
    def add_integers(state: Values, a: Values, b: Values, p: Operand) -> Values:
        return [state[0] + pair_products(isa, a[0], b[0])]

    dtypes = {a.dtype, b.dtype}
    if metric.step is PRODUCT.step and dtypes == {"bfloat16"} and "AVX512BF16" in isa.features:
        return Pairing(replace(metric, step=_add_bfloat16), lambda x: x.bitcast("i32") >> 16)
    if metric is INTEGER_PRODUCT and dtypes <= {"int8", "int16"} and isa.architecture == "x86_64":
        return Pairing(replace(metric, step=add_integers), lambda x: x)
    return None


def _add_bfloat16(state: Values, a: Values, b: Values, p: Operand) -> Values:
    def register(at: int) -> Value:
        pairs = (emit("llvm.bitcast", [side[0].part(at, _REGISTER)], "bf16", 2 * _REGISTER) for side in (a, b))
        return intrinsic("x86.avx512bf16.dpbf16ps.512", state[0].part(at, _REGISTER), *pairs)

    return [concatenate([register(at) for at in range(0, state[0].lanes, _REGISTER)])]
