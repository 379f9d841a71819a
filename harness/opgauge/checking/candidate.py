"""The function under test as a backend, and a way to call that in this process."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opgauge.adapters.tensors import TensorBackend, TensorKernel
from opgauge.backend import Backend, BadOutputs, FunctionBackend, Kernel
from opgauge.checking.call import ExampleCall, module_of
from opgauge.checking.libraries import Function, is_tensor, parameters_of_module, to_numpy
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.isolation.backend import IsolatedBackend
from opgauge.isolation.caller import KernelCaller
from opgauge.isolation.guards import same_bits
from opgauge.isolation.record import CallRecord, Observation
from opgauge.plugins import Source
from opgauge.spec.model import Attributes, Inputs, Operation

_PATIENCE = 0.25  # seconds for a thread that a call has started; the thread of a pool never ends
_COMPILER_SETTINGS = (
    "recompile_limit",
    "accumulated_recompile_limit",
    "suppress_errors",
    "fail_on_recompile_limit_hit",
)


def twins_of(reference: Function, candidate: Function) -> dict[str, str]:
    """For each parameter of the reference, the candidate's: that of the same name, or else of the same values."""
    own = parameters_of_module(module_of(reference))
    others = parameters_of_module(module_of(candidate))
    twins: dict[str, str] = {}

    def is_named_alike(name: str, other: str) -> bool:
        return other.replace("_orig_mod.", "") == name  # torch.compile wraps a module under that name

    def has_same_values(name: str, other: str) -> bool:
        return own[name].dtype == others[other].dtype and same_bits(to_numpy(own[name]), to_numpy(others[other]))

    for are_twins in (is_named_alike, has_same_values):
        for name in own:
            free = (other for other in others if other not in twins.values() and others[other].shape == own[name].shape)
            if name not in twins and (found := next((other for other in free if are_twins(name, other)), None)):
                twins[name] = found
    return twins


def backend_of(call: ExampleCall, candidate: Function, op: str, contract: Contract) -> Backend:
    twins = twins_of(call.function, candidate)
    # A module may keep its parameters in another type than the reference does.
    own = parameters_of_module(module_of(candidate))
    dtypes = [own[twins[slot.parameter]].dtype if slot.parameter in twins else None for slot in call.slots]

    def kernel(*arrays: Any, **attributes: float) -> tuple[Any, ...] | None:
        given = [array if dtype is None else array.to(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
        outputs = call.invoke(candidate, given, attributes, twins)
        return tuple(outputs) or None

    device = call.library.device
    backend = _WatchedBackend(op, {op: kernel}, device) if device else FunctionBackend(op, {op: kernel})
    backend.declared_contracts = {op: contract}
    return backend


class _WatchedBackend(TensorBackend):
    def kernel_of(self, function: Callable[..., Any], attributes: Attributes) -> Kernel:
        return WatchedKernel(function, attributes, self.torch_device)


class WatchedKernel(TensorKernel):
    """Also sees that the outputs are plain tensors of their own, which are finished when the call returns."""

    _earlier: Sequence[Any] = ()

    def run(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        threads = {*threading.enumerate()}
        transfer, result = self.call(self.upload(inputs, out))
        tensors = [item for item in result or () if is_tensor(item)]
        for tensor in tensors:
            if type(tensor) not in (self.torch.Tensor, self.torch.nn.Parameter):
                raise BadOutputs(f"returned a {type(tensor).__name__}, which may put its work off; expected a Tensor")
        # These copies wait only for the current stream, so they see what the caller's next kernel would.
        on_return = [tensor.clone() for tensor in tensors]
        for thread in {*threading.enumerate()} - threads:
            thread.join(_PATIENCE)
        self.synchronize()
        if not all(map(same_bits, map(to_numpy, on_return), map(to_numpy, tensors))):
            raise RuntimeError(
                "an output changed after the call had returned: work was left on another stream or thread"
            )
        if not self.shares_memory:  # On the host, the caller sees reused memory itself.
            self._refuse_reuse(tensors, transfer.inputs)
        return self.download((transfer, result))

    def _refuse_reuse(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        def places(tensors: Sequence[Any]) -> set[int]:
            return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}

        earlier = self._earlier
        self._earlier = outputs  # While they are kept, an allocator can't hand out their memory again.
        if places(outputs) & places(earlier) - places(inputs):
            raise RuntimeError("returns the same memory on every call")


class InProcessBackend(IsolatedBackend):
    """A crash here would end the user's process, so the pages beside the arrays hold poison and aren't protected."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, timeout=0)
        self._caller = KernelCaller(source, is_in_process=True)

    def contracts(self, op: Operation) -> Sequence[Contract]:
        return self._caller.learn(op)

    def perform(self, op: Operation, record: CallRecord) -> list[Observation]:
        self._caller.learn(op)
        calls = [replace(call, protection="open") for call in record.calls]
        with _compiler_settings_kept():
            seen = list(self._caller.perform(replace(record, calls=calls)))
        if any(fault.reason.startswith("raised KeyboardInterrupt") for each in seen for fault in each.faults):
            raise KeyboardInterrupt
        return seen


@contextlib.contextmanager
def _compiler_settings_kept() -> Iterator[None]:
    """The caller forbids torch.compile to fall back, which must not outlast the check in a user's process."""
    config = sys.modules.get("torch._dynamo.config")
    settings: Mapping[str, Any] = {name: getattr(config, name) for name in _COMPILER_SETTINGS} if config else {}
    try:
        yield
    finally:
        for name, value in settings.items():
            setattr(config, name, value)
