"""The side that loads a backend and calls its kernels. It watches behaviour, and leaves values to the judge."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opgauge.adapters.c.backend import SCRATCH_ALIGNMENT, CKernel
from opgauge.adapters.c.calls import KernelLost
from opgauge.backend import BadOutputs, Kernel, contracts_of, outputs_of
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.errors import SetupError
from opgauge.faults import Fault
from opgauge.isolation.guards import Arena, Guarded, room_for, same_outputs
from opgauge.isolation.process_state import FloatingPointState, forbid_fallbacks
from opgauge.isolation.record import Call, CallRecord, Observation, Operand
from opgauge.plugins import Source
from opgauge.spec.document import Place, read_bytes
from opgauge.spec.functions import describe_exception
from opgauge.spec.model import Layout, Operation

_KEPT_BYTES = 32 << 20  # of one arena, from one case to the next


class KnownFailures(NamedTuple):
    """A file of them. Its content comes along, since it may be on another machine."""

    name: str
    content: bytes


@dataclass(frozen=True)
class Description:
    """What a backend says of itself."""

    unavailable: str | None = None
    device: str = ""
    contracts: Mapping[str, Sequence[Contract]] = field(default_factory=dict)  # of the operations that it has
    kernel_names: Mapping[str, Place | None] = field(default_factory=dict)
    expected_failures: KnownFailures | None = None
    variants: tuple[str, ...] = ()
    worth_timing: bool = True
    on_host: bool = True
    is_reference: bool = False
    floating_point_mode: str = ""  # once it is loaded

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(self.contracts)


class KernelCaller:
    def __init__(self, source: Source, is_in_process: bool = False, reraise: bool = False) -> None:
        """With `reraise`, a kernel's exception goes on up, to a debugger."""
        try:
            self.backend = source.load()
        except SetupError:
            raise
        except (Exception, SystemExit) as error:
            raise SetupError(f"the backend {source.label} can't be loaded: {describe_exception(error)}") from error
        self.is_in_process = is_in_process  # If not, outputs that repeat are sent only once.
        self.reraise = reraise
        self.ops: dict[str, Operation] = {}
        self._arenas: dict[str, Arena] = {}

    def describe(self, ops: Sequence[Operation]) -> Description:
        backend = self.backend
        try:
            if reason := backend.unavailable():
                return Description(str(reason))
            path = backend.expected_failures
            return Description(
                device=str(backend.device()),
                contracts={op.name: contracts_of(backend, op) for op in ops if backend.supports(op)},
                kernel_names=dict(backend.kernel_names()),
                expected_failures=KnownFailures(str(path), read_bytes(Path(path))) if path else None,
                variants=tuple(dict.fromkeys(variant for op in ops for variant in backend.variants.get(op.name, ()))),
                worth_timing=bool(backend.worth_timing),
                on_host=bool(backend.on_host),
                is_reference=backend.is_reference,
                floating_point_mode=FloatingPointState().mode,
            )
        except SetupError as error:
            return Description(str(error))
        except (Exception, SystemExit) as error:
            return Description(describe_exception(error))

    def learn(self, op: Operation) -> Sequence[Contract]:
        self.ops[op.name] = op
        return contracts_of(self.backend, op)

    def perform(self, record: CallRecord) -> Iterator[Observation]:
        """Make each call in turn. They share their memory, so whatever a kernel wrongly remembers shows."""
        forbid_fallbacks()
        state = FloatingPointState()
        kernels: dict[int, Kernel] = {}
        seen: list[Observation] = []
        earlier: list[Array] = []  # what the kernel returned in its own memory, kept so that it can't be reused
        for call in record.calls:
            observation = self._observe(record, call, kernels, earlier)
            if observation.is_fatal and isinstance(kernel := kernels.get(id(call.attributes)), CKernel):
                observation = replace(observation, is_replaced=kernel.program.restart())
            if change := state.undo_change():
                observation = replace(observation, faults=[*observation.faults, Fault("state", change)])
            seen.append(observation)
            twin = next((i for i, other in enumerate(seen[:-1]) if _is_repeat(other, observation)), None)
            is_sent_already = twin is not None and not self.is_in_process
            yield replace(observation, outputs=None, repeats=twin) if is_sent_already else observation
            if observation.is_fatal:
                break
        self._arenas = {name: arena for name, arena in self._arenas.items() if arena.size <= _KEPT_BYTES}

    def _observe(self, record: CallRecord, call: Call, kernels: dict[int, Kernel], earlier: list[Array]) -> Observation:
        op = self.ops[record.op]
        own = [output for output in call.outputs if output.name not in record.in_place]
        operands = [operand for operand in (*call.inputs, *own) if operand]
        guarded = {o.name: self._place(o, record, call, position) for position, o in enumerate(operands, 1)}
        # Whatever a kernel does to an array's shape or flags stays with its view.
        arrays = {name: each.array.view() for name, each in guarded.items()}
        inputs = [arrays[operand.name] if operand else None for operand in call.inputs]
        out = {output.name: arrays[record.in_place.get(output.name, output.name)] for output in call.outputs}
        faults: list[Fault] = []
        try:
            with np.errstate(all="ignore"):
                if id(call.attributes) not in kernels:
                    dtypes = {operand.name: operand.layout.dtype for operand in call.inputs if operand}
                    kernels[id(call.attributes)] = self.backend.prepare(op, dtypes, dict(call.attributes))
                kernel = kernels[id(call.attributes)]
                if isinstance(kernel, CKernel):
                    kernel.allocate = functools.partial(self._scratch, record, call, guarded)
                    kernel.report = faults.append
                    kernel.reuses_handle = call.placement == "start"
                result = kernel.run(inputs, list(out.values()))
            given = {name: guarded[record.in_place.get(name, name)].array for name in out}
            returned = outputs_of(op, result, given, record.in_place)
            faults += _reused_memory(returned, earlier, [each.array for each in guarded.values()])
            observation = Observation([a if a is None else np.array(a, order="C") for a in returned.values()])
        except KernelLost as lost:
            observation = Observation(faults=[lost.fault], is_fatal=True)
        except BadOutputs as bad:
            observation = Observation(faults=[Fault("type", str(bad))])
        except BaseException as error:
            if self.reraise or isinstance(error, SetupError):
                raise
            observation = self._failure(error)
        changed = [name for name, each in guarded.items() if name not in record.in_place.values() and each.is_changed()]
        stray = [fault for each in guarded.values() if (fault := each.stray_write())]
        faults = [*stray[:1], *(Fault("mutation", f"changed its input {name}") for name in changed[:1]), *faults]
        return replace(observation, faults=[*faults, *observation.faults], is_fatal=observation.is_fatal or bool(stray))

    def _place(self, operand: Operand, record: CallRecord, call: Call, position: int) -> Guarded:
        reads_past = record.reads_past if operand.values is not None else 0
        room = room_for(operand, record.alignment, reads_past)
        if operand.name not in self._arenas or self._arenas[operand.name].size < room:
            self._arenas[operand.name] = Arena(room)
        return Guarded(operand, self._arenas[operand.name], call, record.skew * position, record.alignment, reads_past)

    def _scratch(self, record: CallRecord, call: Call, guarded: dict[str, Guarded], name: str, size: int) -> Array:
        """A C kernel's working memory, poisoned and guarded as an output is."""
        operand = Operand(name, Layout((size,), np.dtype(np.uint8)), (1,))
        aligned = replace(record, alignment=max(record.alignment, SCRATCH_ALIGNMENT))
        guarded[name] = self._place(operand, aligned, call, len(guarded) + 1)
        return guarded[name].array

    def _failure(self, error: BaseException) -> Observation:
        # After an illegal access, a CUDA context fails every later call too.
        is_lost = not isinstance(error, NotImplementedError) and not self.backend.on_host and self._has_lost_device()
        if isinstance(error, ValueError | NotImplementedError) and not is_lost:
            refusal = "unsupported" if isinstance(error, NotImplementedError) else "invalid"
            return Observation(refusal=refusal, message=describe_exception(error))
        kind = "memory" if isinstance(error, MemoryError) else "crash" if isinstance(error, SystemExit) else "error"
        fault = Fault(kind, f"raised {describe_exception(error)}")
        return Observation(faults=[fault], is_fatal=is_lost or kind != "error")

    def _has_lost_device(self) -> bool:
        try:
            return bool(self.backend.unavailable())
        except Exception:
            return True


def _reused_memory(returned: Mapping[str, Any], earlier: list[Array], ours: Sequence[Array]) -> list[Fault]:
    fresh = {n: a for n, a in returned.items() if a is not None and not any(np.may_share_memory(a, o) for o in ours)}
    reused = [name for name, array in fresh.items() if any(np.may_share_memory(array, old) for old in earlier)]
    earlier[:] = fresh.values()
    return [Fault("state", f"returns the same memory as {name} on every call") for name in reused[:1]]


def _is_repeat(a: Observation, b: Observation) -> bool:
    return a.outputs is not None and b.outputs is not None and same_outputs(a.outputs, b.outputs)
