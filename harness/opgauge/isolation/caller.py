"""The side that loads a backend and calls its kernels. It watches behaviour, and leaves values to the judge."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opgauge.backend import Kernel, dtypes_of
from opgauge.cases.data import CaseData
from opgauge.dtypes import Array
from opgauge.errors import SetupError
from opgauge.isolation.guards import POISONS, Guarded, fenced
from opgauge.judge.verdict import Fault
from opgauge.plugins import Source
from opgauge.spec.document import read_bytes
from opgauge.spec.functions import describe_exception
from opgauge.spec.model import Attributes, Inputs, Layout, Operation, layouts_of


class KnownFailures(NamedTuple):
    """A file of them. Its content comes along, since it may be on another machine."""

    name: str
    content: bytes


@dataclass(frozen=True)
class Description:
    """What a backend says of itself."""

    unavailable: str | None = None
    device: str = ""
    ops: tuple[str, ...] = ()
    expected_failures: KnownFailures | None = None
    variants: tuple[str, ...] = ()
    worth_timing: bool = True


@dataclass(frozen=True)
class Observation:
    """One of: the outputs of each call that gave different ones, a refusal, or a fault."""

    outputs: list[list[Array]] = field(default_factory=list)
    refusal: str | None = None  # invalid or unsupported
    message: str = ""
    fault: Fault | None = None


class _Misbehaved(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.fault = Fault(kind, reason)


class KernelCaller:
    def __init__(self, source: Source, reraise: bool = False) -> None:
        """With `reraise`, a kernel's exception goes on up, to a debugger."""
        try:
            self.backend = source.load()
        except SetupError:
            raise
        except (Exception, SystemExit) as error:
            raise SetupError(f"the backend {source.label} can't be loaded: {describe_exception(error)}") from error
        self.reraise = reraise
        self.ops: dict[str, Operation] = {}

    def describe(self, ops: Sequence[Operation]) -> Description:
        try:
            if reason := self.backend.unavailable():
                return Description(str(reason))
            names = tuple(op.name for op in ops if self.backend.supports(op))
            backend = self.backend
            path = backend.expected_failures
            known = KnownFailures(str(path), read_bytes(Path(path))) if path else None
            variants = tuple(dict.fromkeys(variant for op in ops for variant in backend.variants.get(op.name, ())))
            return Description(None, str(backend.device()), names, known, variants, backend.worth_timing)
        except SetupError as error:
            return Description(str(error))
        except (Exception, SystemExit) as error:
            return Description(describe_exception(error))

    def learn(self, op: Operation) -> None:
        self.ops[op.name] = op

    def exercise(self, name: str, trial: CaseData, fence: bool = True) -> Observation:
        try:
            with np.errstate(all="ignore"):
                return Observation(_Exercise(self, self.ops[name], trial).run(fence))
        except _Misbehaved as misbehaved:
            return Observation(fault=misbehaved.fault)
        except (ValueError, NotImplementedError) as error:
            if self.reraise:
                raise
            refusal = "unsupported" if isinstance(error, NotImplementedError) else "invalid"
            return Observation(refusal=refusal, message=describe_exception(error))
        except BaseException as error:
            if self.reraise or isinstance(error, SetupError):
                raise
            kind = "memory" if isinstance(error, MemoryError) else "crash" if isinstance(error, SystemExit) else "error"
            return Observation(fault=Fault(kind, f"raised {describe_exception(error)}"))


class _Exercise:
    """The calls of one trial, all but the last in the same buffers:

    1. other data under a changed attribute, and 2. other data under the same attributes. Whatever a kernel
       remembers from these spoils the next call, so they need no reference of their own.
    3. the judged call.
    4. the same again, with another poison, and with the inputs ending at a protected page.
    """

    def __init__(self, executor: KernelCaller, op: Operation, trial: CaseData) -> None:
        self.backend, self.op, self.trial = executor.backend, op, trial
        self.layouts = layouts_of(trial.inputs)
        self.inputs = [
            layout and self._guarded(tensor.name, layout, i)
            for i, (tensor, layout) in enumerate(zip(op.inputs, self.layouts, strict=True))
        ]

    def run(self, fence: bool) -> list[list[Array]]:
        trial, outputs = self.trial, self._outputs(self.trial.attributes)
        kernel = self._prepare(trial.attributes)
        if trial.once:
            return [self._call(kernel, self._fill(trial.inputs, POISONS[0]), outputs, POISONS[0])]
        if (changed := trial.decoy_attributes) is not None:
            self._decoy(changed, None, self._outputs(changed))
        self._decoy(trial.attributes, kernel, outputs)
        returned = self._call(kernel, self._fill(trial.inputs, POISONS[0]), outputs, POISONS[0])
        first = [np.array(array, order="C") for array in returned]

        gaps = [trial.gaps.get(tensor.name, 0) for tensor in self.op.inputs]
        inputs = [a if a is None else fenced(a, gap, fence) for a, gap in zip(trial.inputs, gaps, strict=True)]
        again = self._call(kernel, inputs, outputs, POISONS[1])
        for tensor, given, kept in zip(self.op.inputs, inputs, trial.inputs, strict=True):
            if given is not None and kept is not None and given.tobytes() != kept.tobytes():
                raise _Misbehaved("mutation", f"changed its input {tensor.name}")
        ours = [guarded.array for guarded in (*self.inputs, *outputs) if guarded]
        for output, a, b in zip(self.op.outputs, returned, again, strict=True):
            if np.may_share_memory(a, b) and not any(np.may_share_memory(a, array) for array in ours):
                raise _Misbehaved("state", f"returns the same memory as {output.name} on every call")
        if all(a.tobytes() == b.tobytes() for a, b in zip(first, again, strict=True)):
            return [first]
        return [first, [np.array(array, order="C") for array in again]]

    def _guarded(self, name: str, layout: Layout, position: int) -> Guarded:
        return Guarded(name, layout, self.trial.gaps.get(name, 0), self.trial.skew * (position + 1))

    def _outputs(self, attributes: Attributes) -> list[Guarded]:
        layouts = self.op.output_layouts(self.op.bind(self.layouts, attributes))
        named = zip(self.op.outputs, layouts, strict=True)
        return [self._guarded(o.name, layout, len(self.inputs) + i) for i, (o, layout) in enumerate(named)]

    def _prepare(self, attributes: Attributes) -> Kernel:
        return self.backend.prepare(self.op, dtypes_of(self.op, self.trial.inputs), dict(attributes))

    def _fill(self, values: Inputs, poison: int) -> list[Array | None]:
        return [guarded.fill(poison, v) if guarded else None for guarded, v in zip(self.inputs, values, strict=True)]

    def _decoy(self, attributes: Attributes, kernel: Kernel | None, outputs: list[Guarded]) -> None:
        inputs = self._fill(self.trial.decoy_inputs, POISONS[1])
        out = [guarded.fill(POISONS[1]) for guarded in outputs]
        with contextlib.suppress(Exception):  # an exception here is another case's verdict
            (kernel or self._prepare(attributes)).run(inputs, out)
        self._check_memory(outputs)

    def _call(self, kernel: Kernel, inputs: Inputs, outputs: list[Guarded], poison: int) -> list[Array]:
        result = kernel.run(inputs, [guarded.fill(poison) for guarded in outputs])
        self._check_memory(outputs)
        return check_outputs(self.op, result, [Layout(g.array.shape, g.array.dtype) for g in outputs])

    def _check_memory(self, outputs: list[Guarded]) -> None:
        touched = [guarded for guarded in self.inputs if guarded and guarded.changed()]
        for guarded in (*outputs, *touched):
            if overrun := guarded.overrun():
                raise _Misbehaved("overrun", overrun)
        if touched:
            raise _Misbehaved("mutation", f"changed its input {touched[0].name}")


def check_outputs(op: Operation, result: Any, layouts: Sequence[Layout]) -> list[Array]:
    items = result if isinstance(result, tuple) or (isinstance(result, list) and len(layouts) > 1) else [result]
    if result is None:
        raise _Misbehaved("type", "returned None; a kernel returns its outputs, or takes a parameter named out")
    if len(items) != len(layouts):
        names = ", ".join(output.name for output in op.outputs)
        raise _Misbehaved("type", f"returned {len(items)} value{'s' * (len(items) != 1)}; expected {names}")
    arrays = []
    for output, item, (shape, dtype) in zip(op.outputs, items, layouts, strict=True):
        if not isinstance(item, np.ndarray | np.generic | float):
            raise _Misbehaved("type", f"{output.name} is a {type(item).__name__}; expected a NumPy array")
        arrays.append(array := np.asarray(item))
        if array.dtype != dtype:
            raise _Misbehaved("type", f"{output.name} is {array.dtype}; expected {dtype}")
        if array.shape != shape:
            raise _Misbehaved("type", f"{output.name} has shape {list(array.shape)}; expected {list(shape)}")
    return arrays
