"""Tiles for inner products of bfloat16, where one instruction takes two components into a float32 sum."""

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.tiles import Tiling
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.values import Value, ceil_div, concatenate, emit, intrinsic, select
from opgauge_iree.kernels.metrics import Values

_REGISTER = 16  # lanes


class PairedTiling(Tiling):
    """Each staged word holds a pair of components. An odd last one is paired with 0."""

    per_step = 2

    def _step(self, state: Values, a: Values, b: Values) -> Values:
        def register(at: int) -> Value:
            pairs = (emit("llvm.bitcast", [side[0].part(at, _REGISTER)], "bf16", 2 * _REGISTER) for side in (a, b))
            return intrinsic("x86.avx512bf16.dpbf16ps.512", state[0].part(at, _REGISTER), *pairs)

        return [concatenate([register(at) for at in range(0, state[0].lanes, _REGISTER)])]

    def _put(self, vector: Value, k: Value, components: Value) -> None:
        place, high = self._in_panel(vector, k // 2, 0), components.bitcast("i32")
        low = memory.load(place, high.lanes).bitcast("i32") & 0xFFFF
        memory.store(place, select((k % 2).equals(0), high >> 16, low | high).bitcast("f32"))

    def _stage_queries(self, first: Value, height: Value) -> None:
        for i in loop(0, height):
            for strip in self.task.strips(ceil_div(self.d, 2)):
                words = strip.load_words(self.queries + (first + i) * self.query_stride, self.d)
                strip.store(self.staged + i * self.d, words.bitcast("f32"))
