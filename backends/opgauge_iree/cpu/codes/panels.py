"""The schedule for many rows of bytes.

The codes of 16 columns are copied into a panel, with one column to a lane and four codes to a word. A few rows at a
time run over it. Their sums stay integers until a group of weights ends, and only then meet the scales.
"""

from collections.abc import Sequence

from opgauge import BLOCK_FORMATS
from opgauge_iree.cpu import memory
from opgauge_iree.cpu.codes.activations import LARGEST_BYTE, WORDS, lift_of
from opgauge_iree.cpu.codes.operands import Operands, byte_products, joint_scale, lifted, whole_run, word_sums
from opgauge_iree.cpu.panels import transpose_fours
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.runs import RUN
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.tile import Span, up_to
from opgauge_iree.ir.values import Value, any_lane, ceil_div, concatenate, constant, from_elements
from opgauge_iree.kernels.blocks import DECODERS, Block, Scale, decode_part

COLUMNS = 16
ROWS = 192  # that share one copy of a panel
_LANES = 8
_CHUNK = 32  # runs, whose panel fits in any L1 cache
_LINES = WORDS + 2  # of the panel for a run: its words, and then its two scales, or its scale and offset
_MOST_HEIGHT = 8
_PANEL = _CHUNK * _LINES * COLUMNS
ROOM = _PANEL + (ROWS + _MOST_HEIGHT) * COLUMNS  # The sums follow the panel.


def multiply(task: CpuTask, operands: Operands, group_words: Value, *, format: str) -> None:
    """`group_words` comes at run time, or the compiler would unroll its loop and run out of registers."""
    across = ceil_div(operands.n, COLUMNS)
    for item in task.items(across * ceil_div(operands.m, ROWS)):
        rows = up_to(operands.m).piece(item // across, ROWS)
        columns = up_to(operands.n).piece(item % across, COLUMNS)
        tile = _Tile(task, operands, format, rows, columns, group_words)
        for row in loop(0, rows.size + _MOST_HEIGHT):
            memory.store(tile.sums + row * COLUMNS, constant(0, "f32", COLUMNS))
        for chunk in up_to(operands.count).pieces(_CHUNK):
            tile.stage(chunk)
            for group in rows.pieces(tile.height):
                tile.add(group, chunk)
        tile.store()


class _Tile:
    def __init__(
        self, task: CpuTask, operands: Operands, format: str, rows: Span, columns: Span, group_words: Value
    ) -> None:
        self.task = task
        self.operands = operands
        self.format = format
        self.rows = rows
        self.columns = columns
        self.height = _MOST_HEIGHT * task.isa.registers // 32
        self.panel = operands.room(task)
        self.sums = self.panel + _PANEL
        self.decoder = DECODERS[format]
        self.group_words = group_words

    def stage(self, chunk: Span) -> None:
        """Lanes past the last column repeat it."""
        layout = BLOCK_FORMATS[self.format]
        per_block = layout.size // RUN
        for lane in loop(0, COLUMNS, _LANES):
            rows = [self.operands.weights(self.columns.clamped(self.columns.start + lane + i)) for i in range(_LANES)]
            for run in loop(*chunk):
                blocks = [Block(self.format, row + run // per_block * layout.record.itemsize) for row in rows]
                weights = [decode_part(whole_run(self.task), block, run % per_block) for block in blocks]
                lines = _transposed([lifted(self.format, each.codes) for each in weights])
                for numbers in zip(*(_numbers(each.scales) for each in weights), strict=True):
                    lines.append(from_elements(numbers).bitcast("i32"))
                for number, line in enumerate(lines):
                    memory.store(self._line(run - chunk.start, number) + lane, line)

    def add(self, rows: Span, chunk: Span) -> None:
        """A short group repeats its last row, into the room past the sums."""
        x = self.operands.x
        per_run = RUN // self.decoder.group
        firsts = [rows.clamped(rows.start + i) * self.operands.count + chunk.start for i in range(self.height)]
        for run in loop(0, chunk.size):
            words = [x.words + (first + run) * WORDS for first in firsts]
            for group in range(per_run):
                for (i, lane), product in self._products(run, group * WORDS // per_run, words).items():
                    own = firsts[i] + run
                    excess = memory.load(x.excess + (own * 4 + (group if per_run > 1 else 2)))
                    scale, offset = (self._floats(run, number, lane) for number in (WORDS + group, WORDS + 1))
                    place = self.sums + ((rows.start - self.rows.start + i) * COLUMNS + lane)
                    total = memory.load(place, _LANES)
                    exact = (product - excess if lift_of(self.format) else product).to("f32", signed=True)
                    total += exact * joint_scale(self.format, scale, memory.load(x.scales + own))
                    if self.decoder.has_offset:
                        total -= offset * memory.load(x.sums + own)
                    memory.store(place, total)

    def _products(self, run: Value, first: int, rows: Sequence[Buffer]) -> dict[tuple[int, int], Value]:
        """Of one group from its first word on, by row and first lane. They are added in 16 bits while they fit."""
        lift = lift_of(self.format)
        largest_code = -self.decoder.lowest if lift is None else self.decoder.highest + lift
        fitting_words = 2**15 // (2 * LARGEST_BYTE * largest_code)  # A word gives each 16-bit lane two products.
        stays_short = fitting_words >= self.decoder.group // 4
        zero = constant(0, "i16", 2 * _LANES) if stays_short else constant(0, "i32", _LANES)
        sums = {(i, lane): Variable(zero) for i in range(self.height) for lane in range(0, COLUMNS, _LANES)}
        step = 1 if stays_short else min(fitting_words, 2)
        for start in loop(first, first + self.group_words, step):
            for (i, lane), total in sums.items():
                words = [start + j for j in range(step)]
                weights = [memory.load(self._line(run, word) + lane, _LANES) for word in words]
                own = [memory.load(rows[i] + word).splat(_LANES) for word in words]
                first_pairs, *others = (byte_products(self.format, *both) for both in zip(weights, own, strict=True))
                pairs = sum(others, first_pairs)
                total += pairs if stays_short else word_sums(self.task, pairs)
        return {place: word_sums(self.task, total) if stays_short else total for place, total in sums.items()}

    def _line(self, run: Value, number: Value | int) -> Buffer:
        return memory.reinterpret(self.panel, "int32") + (run * _LINES + number) * COLUMNS

    def _floats(self, run: Value, number: int, lane: int) -> Value:
        return memory.load(self._line(run, number) + lane, _LANES).bitcast("f32")

    def store(self) -> None:
        for row in loop(*self.rows):
            out = self.operands.y + row * self.operands.n
            results = memory.load(self.sums + (row - self.rows.start) * COLUMNS, COLUMNS)
            memory.store(out + self.columns.start, results, self.columns.size)
            with when(any_lane(~is_finite(results))):
                for column in loop(*self.columns):
                    with when(~is_finite(memory.load(out + column))):
                        memory.store(out + column, self.operands.in_floats(self.task, self.format, row, column))


def _numbers(scales: Sequence[Scale]) -> list[Value]:
    return [each.scale for each in scales] + [each.offset for each in scales if each.offset is not None]


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Of eight vectors of eight words."""
    halves = ([concatenate([row.part(at, 4) for row in rows[i::4]]) for i in range(4)] for at in (0, 4))
    return [line for half in halves for line in transpose_fours(half)]
