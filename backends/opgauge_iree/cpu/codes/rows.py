"""The schedule for a row or two. Each weight is used once, so the weights stream by in their own order."""

import itertools
from collections.abc import Sequence

from opgauge import BLOCK_FORMATS
from opgauge_iree.cpu import memory
from opgauge_iree.cpu.codes.activations import LOW_BITS, WORDS, lift_of
from opgauge_iree.cpu.codes.operands import Operands, byte_products, joint_scale, lifted, whole_run, word_sums
from opgauge_iree.cpu.pairs import pair_products
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.runs import RUN
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, concatenate, constant, intrinsic, minimum, shuffle
from opgauge_iree.kernels.blocks import DECODERS, Block, Groups, Place

LANES = 8  # scales that are decoded at once
_STEP = 256  # weights in one turn of the inner loop


def multiply(task: CpuTask, operands: Operands, *, format: str, in_bytes: bool) -> None:
    for column in task.items(operands.n):
        for row in loop(0, operands.m):
            product = _InnerProduct(task, operands, format, in_bytes, (row, column))
            offsets = product.store_scales()
            result = Variable(task.sum(product.of_codes() - offsets))
            with when(~is_finite(result)):
                result.set(operands.in_floats(task, format, row, column))
            task.write(operands.y + (row * operands.n + column), result)


class _InnerProduct:
    def __init__(
        self, task: CpuTask, operands: Operands, format: str, in_bytes: bool, place: tuple[Value, Value]
    ) -> None:
        row, column = place
        self.task = task
        self.x = operands.x
        self.format = format
        self.in_bytes = in_bytes
        self.decoder = DECODERS[format]
        self.size = BLOCK_FORMATS[format].size
        self.block_bytes = BLOCK_FORMATS[format].record.itemsize
        self.blocks = operands.count * RUN // self.size
        self.first_run = row * operands.count
        self.weights = operands.weights(column)
        self.upcoming = operands.weights(column + 1)
        self.scales = operands.room(task)

    def store_scales(self) -> Value:
        """Those of the weights times those of x, for each group. Gives the sum of the offsets' terms, in lanes."""
        per_block = self.size // self.decoder.group
        step = max(LANES // per_block, 1)
        whole = self.blocks - self.blocks % step
        offsets = Variable(constant(0, "f32", LANES))

        def store(first: Value, numbers: Sequence[Value]) -> None:
            for start in range(0, per_block, LANES):
                groups = range(start, min(start + LANES, per_block))
                scale = self.decoder.scale(_GroupLanes([*map(self._block, numbers)], groups))
                group = first * per_block + start
                of_x = self._of_groups(self.x.scales, group)
                memory.store(self.scales + group, joint_scale(self.format, scale.scale, of_x))
                if scale.offset is not None:
                    offsets.set(offsets + scale.offset * self._of_groups(self.x.sums, group))

        for first in loop(0, whole, step):
            store(first, [first + i for i in range(step)])
        if step > 1:
            with when(whole < self.blocks):
                store(whole, [minimum(whole + i, self.blocks - 1) for i in range(step)])
        return offsets

    def of_codes(self) -> Value:
        """The rest of the sum, in lanes. Two totals take turns, which hides the latency of their additions."""
        totals = [Variable(constant(0, "f32", WORDS)) for _ in range(2)]
        step = _STEP // self.size
        whole = self.blocks - self.blocks % step
        for start, stop, count in [(constant(0, INDEX), whole, step), (whole, self.blocks, 1)][: min(step, 2)]:
            for first in loop(start, stop, count):
                for line in range(0, count * self.block_bytes, memory.CACHE_LINE):
                    memory.prefetch(self.upcoming + (first * self.block_bytes + line))
                runs = itertools.product(range(count), range(self.size // RUN))
                for (i, part), total in zip(runs, itertools.cycle(totals)):
                    codes = self.decoder.codes(whole_run(self.task), self._block(first + i), constant(part, INDEX))
                    run = (first + i) * (self.size // RUN) + part
                    total += self._word_products(codes, self.first_run + run) * self._stored_scales(run)
        return totals[0] + totals[1]

    def _block(self, number: Value) -> Block:
        return Block(self.format, self.weights + number * self.block_bytes)

    def _of_groups(self, by_run: Buffer, first: Value) -> Value:
        per_run = RUN // self.decoder.group
        values = memory.load(by_run + (self.first_run + first // per_run), LANES // per_run)
        return shuffle(values, values, [lane // per_run for lane in range(LANES)])

    def _stored_scales(self, run: Value) -> Value:
        per_run = RUN // self.decoder.group
        # Without the fences, the compiler would use three shuffles in place of two loads and a blend.
        first, last = (
            intrinsic("arithmetic.fence", memory.load(self.scales + (run * per_run + i)).splat(WORDS))
            for i in (0, per_run - 1)
        )
        return shuffle(first, last, [lane + WORDS * (lane >= WORDS // 2) for lane in range(WORDS)])

    def _word_products(self, codes: Value, run: Value) -> Value:
        """Each lane has the sum for four weights, without their scales."""
        if self.in_bytes:
            x = memory.load(self.x.words + run * WORDS, WORDS)
            sums = word_sums(self.task, byte_products(self.format, lifted(self.format, codes), x))
            if lift_of(self.format):
                sums -= memory.load(self.x.word_excess + run * WORDS, WORDS)
            return sums.to("f32", signed=True)
        pairs = codes.bitcast("i16")
        sides = [(pairs << 8).bitcast("i32"), (pairs & 0xFF00).bitcast("i32")]

        def times(part: int) -> Value:
            even, odd = (
                pair_products(self.task.isa, side, memory.load(self.x.words + (run * RUN + i * WORDS), WORDS))
                for i, side in enumerate(sides, 2 * part)
            )
            return (even + odd).to("f32", signed=True)

        return times(0) + times(1) * 2.0**-LOW_BITS


class _GroupLanes(Groups):
    """The same groups of each of some blocks, with a lane for each."""

    def __init__(self, blocks: Sequence[Block], groups: range) -> None:
        self.blocks = blocks
        self.groups = groups
        self.block = blocks[0]
        self.number = constant([*groups] * len(blocks), "i32")

    def byte(self, field: str, place: Place = lambda group: 0, signed: bool = False) -> Value:
        picks = [place(group) for group in self.groups]
        start = min(picks)
        stored = [memory.load(block[field] + start, max(picks) + 1 - start) for block in self.blocks]
        return concatenate([shuffle(each, each, [pick - start for pick in picks]) for each in stored]).to("i32", signed)

    def float16(self, field: str) -> Value:
        stored = [memory.load(memory.reinterpret(block[field], "int16")) for block in self.blocks]
        return self.from_float16(concatenate([each.splat(len(self.groups)) for each in stored]))
