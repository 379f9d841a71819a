from pathlib import Path

import numpy as np

import opgauge


class RowMax(opgauge.Kernel):
    """`upload`, `synchronize` and `download` default to plain host calls. A device would define them too."""

    def call(self, arguments):
        (x,), (y,) = arguments
        return np.max(x, axis=-1, out=y)


class Acme(opgauge.Backend):
    name = "acme"

    def unavailable(self):
        return None  # or why it can't run here, and the cure

    def supports(self, op):
        return op.name == "row_max"

    def prepare(self, op, dtypes, attributes):
        return RowMax()


@opgauge.hookimpl
def opgauge_backends():
    return [Acme()]


@opgauge.hookimpl
def opgauge_specs():
    return [Path(__file__).parent / "specs"]
