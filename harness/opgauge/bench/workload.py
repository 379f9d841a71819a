"""One kernel and its arrays, in the process that times it. The steps are apart so that only the call is timed."""

import time
import zlib
from typing import Any

import numpy as np

from opgauge.backend import Backend, dtypes_of, outputs_of
from opgauge.bench.scenes import CHECKED, Scene, Scenes, raw_bits
from opgauge.cases.views import View, dense_strides
from opgauge.contract import Contract
from opgauge.direct import as_function
from opgauge.dtypes import Array
from opgauge.isolation.process_state import FloatingPointState, forbid_fallbacks
from opgauge.isolation.record import POISONS
from opgauge.judge.verdict import Outputs
from opgauge.spec.model import Layout, Operation
from opgauge.staging import aligned_bytes


class Misbehaviour(Exception):
    """A kernel did something that it must not, whatever its values were. `kind` is that of a `Fault`."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Workload:
    """With `as_called`, a call goes through `opgauge.kernel`, and so includes allocation and transfers."""

    def __init__(
        self, backend: Backend, op: Operation, contract: Contract, scenes: Scenes, as_called: bool = False
    ) -> None:
        case = scenes.case
        self.op = op
        self.scenes = scenes
        self.scene = CHECKED
        self.calls = 0
        self.upload_seconds = 0.0  # of the latest call
        self.download_seconds = 0.0
        self._in_place = {} if as_called else contract.in_place  # `opgauge.kernel` makes its own copies.
        arrays = {
            name: _allocate(draw.layout, case.views.get(name), contract) if draw else None
            for name, draw in case.draws.items()
        }
        self._inputs = list(arrays.values())
        layouts = dict(zip((output.name for output in op.outputs), op.output_layouts(case.scope(op)), strict=True))
        self._out: dict[str, Array] = {}
        for name in contract.output_names(op):
            source = arrays.get(self._in_place.get(name, ""))
            self._out[name] = _allocate(layouts[name], case.views.get(name), contract) if source is None else source
            if source is None and not backend.on_host:  # `discard` may never see it, so it is poisoned once here.
                _poison(self._out[name])
        self._load(CHECKED)
        self._results: Any = None
        self._keywords = {**case.attributes, "out": [*self._out.values()] if case.views else None}

        self._floating_point = FloatingPointState()
        started = time.perf_counter()
        forbid_fallbacks()
        self._function = as_function(backend, op) if as_called else None
        if not as_called:
            self._kernel = backend.prepare(op, dtypes_of(op, self._inputs), dict(case.attributes))
        self.setup_seconds = time.perf_counter() - started

    def stage(self, scene: Scene) -> None:
        """Every scene uses the same memory, so that whatever a kernel remembers by address shows."""
        if scene.draw != self.scene.draw:
            self.check_inputs()
            self._load(scene)
        for array, original in self._originals:
            array[...] = original
        self.scene = scene
        self.scenes.edit(self._inputs, scene)
        self._edited = self.scenes.edited_bytes(self._inputs)
        self.calls += 1
        forbid_fallbacks()  # A kernel may have imported its compiler only in its first call.
        if not self._function:
            started = time.perf_counter()
            self._uploaded = self._kernel.upload(self._inputs, [*self._out.values()])
            self.upload_seconds = time.perf_counter() - started

    def call(self) -> None:
        if self._function:
            self._results = self._function(*self._inputs, **self._keywords)
        else:
            self._results = self._kernel.call(self._uploaded)
            self._kernel.synchronize()

    @property
    def own_seconds(self) -> float | None:
        """Of the latest call, if the kernel is timed where it runs."""
        return None if self._function else self._kernel.own_seconds

    def collect(self) -> Outputs:
        """The call's outputs in the spec's order. They are the kernel's own arrays, so `discard` them next."""
        started = time.perf_counter()
        result = self._results if self._function else self._kernel.download(self._results)
        self.download_seconds = time.perf_counter() - started
        self._results = None
        if change := self._floating_point.undo_change():
            raise Misbehaviour("state", change)
        for i, edited in self.scenes.edited_bytes(self._inputs).items():  # The next edit would hide a change there.
            if edited != self._edited[i] and self.op.inputs[i].name not in self._in_place.values():
                raise Misbehaviour("mutation", f"changed its input {self.op.inputs[i].name}")
        returned = outputs_of(self.op, result, self._out, self._in_place)
        return [returned.get(output.name) for output in self.op.outputs]

    def discard(self, outputs: Outputs) -> None:
        """Poison a call's outputs. That includes new arrays, since the next ones may reuse their memory."""
        for array in outputs:
            if array is None or not array.flags.writeable:
                continue
            if not any(given is not None and np.may_share_memory(array, given) for given in self._inputs):
                _poison(array)

    def check_inputs(self) -> None:
        """Once a round is enough, since a change to an unedited element stays. Reading them all cools the caches."""
        self.scenes.edit(self._inputs, Scene(self.scene.draw))
        for name, checksum in self._checksums().items():
            if checksum != self._loaded[name]:
                raise Misbehaviour("mutation", f"changed its input {name}")

    def _load(self, scene: Scene) -> None:
        self.scene = Scene(scene.draw)
        self._originals: list[tuple[Array, Array]] = []  # of the inputs that outputs are written over
        for tensor, array, values in zip(self.op.inputs, self._inputs, self.scenes.draw(self.scene), strict=True):
            if array is not None and values is not None:
                array[...] = values
                if tensor.name in self._in_place.values():
                    self._originals.append((array, values))
        self._loaded = self._checksums()

    def _checksums(self) -> dict[str, int]:
        return {
            tensor.name: zlib.crc32(np.ascontiguousarray(raw_bits(array)).data)
            for tensor, array in zip(self.op.inputs, self._inputs, strict=True)
            if array is not None and tensor.name not in self._in_place.values()
        }


def _allocate(layout: Layout, view: View | None, contract: Contract) -> Array:
    shape, dtype = layout
    strides = [stride * dtype.itemsize for stride in (view.strides(shape) if view else dense_strides(shape))]
    span = dtype.itemsize + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, aligned_bytes(span + contract.reads_past, contract.alignment), 0, strides)


def _poison(array: Array) -> None:
    if array.flags.c_contiguous:  # Bytes are filled fastest.
        array.reshape(-1).view(np.uint8).fill(POISONS[0])
    else:
        array[...] = np.full(array.itemsize, POISONS[0], np.uint8).view(array.dtype)
