"""What the two schedules share."""

import math
from dataclasses import dataclass

from opgauge_iree.cpu.codes.activations import WORDS, Activations, lift_of
from opgauge_iree.cpu.pairs import pair_products
from opgauge_iree.cpu.task import CpuStrip, CpuTask
from opgauge_iree.ir.control import Variable, loop
from opgauge_iree.ir.runs import RUN, Run
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, constant, intrinsic, select
from opgauge_iree.kernels.blocks import DECODERS, decode


@dataclass(frozen=True)
class Operands:
    x: Activations
    blocks: Buffer
    y: Buffer
    m: Value
    n: Value
    count: Value  # of runs in a row
    row_bytes: Value
    scratch: Buffer
    share: Value  # of the scratch memory, for each thread

    def weights(self, column: Value) -> Buffer:
        return self.blocks + column * self.row_bytes

    def room(self, task: CpuTask) -> Buffer:
        return self.scratch + task.worker * self.share

    def in_floats(self, task: CpuTask, format: str, row: Value, column: Value) -> Value:
        """One result in float64, where nothing overflows on the way."""
        run = whole_run(task)
        total = Variable(constant(0, "f64", RUN))
        for number in loop(0, self.count):
            weights = decode(run, format, self.weights(column), number).values()
            total += weights.to("f64") * run.strip.load(self.x.floats + (row * self.count + number) * RUN).to("f64")
        return task.sum(total).to("f32")


def whole_run(task: CpuTask) -> Run:
    return Run(task, CpuStrip(constant(0, INDEX), RUN, None))


def joint_scale(format: str, of_weights: Value, of_x: Value) -> Value:
    """Where this is so small that it is flushed, a NaN has the result made again in floats."""
    joint = of_weights * of_x
    return select(joint < 2.0**-126, math.nan, joint) if DECODERS[format].has_tiny_scales else joint


def lifted(format: str, codes: Value) -> Value:
    """A run's codes as `byte_products` takes them."""
    return (codes + (lift_of(format) or 0)).bitcast("i32")


def byte_products(format: str, weights: Value, x: Value) -> Value:
    """Of eight words on each side: the sum of each pair of products, in 16 bits."""
    left, right = weights.bitcast("i8"), x.bitcast("i8")
    if lift_of(format) is None:  # The weights hand their signs to x.
        left, right = select(left < 0, -left, left), intrinsic("x86.avx2.psign.b", right, left)
    return intrinsic("x86.avx2.pmadd.ub.sw", left, right, like=x.bitcast("i16"))


def word_sums(task: CpuTask, pairs: Value) -> Value:
    return pair_products(task.isa, pairs.bitcast("i32"), constant(0x10001, "i32", WORDS))
