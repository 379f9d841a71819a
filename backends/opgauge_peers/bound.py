"""For CPU libraries that bind a call to its arrays first, so that running it is all that is left to time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgauge import Array, Attributes, Backend, Contract, DType, Inputs, Kernel, Operation


class BoundCall(NamedTuple):
    run: Callable[[], object]
    # For outputs that the library gives in a form of its own. Without it, `run` has filled those of the call.
    fetch: Callable[[], Any] | None = None


# It takes the inputs, then the outputs, and the attributes as keywords.
Binder = Callable[..., BoundCall]


class _BoundKernel(Kernel):
    def __init__(self, bind: Binder, attributes: Attributes) -> None:
        self.bind = bind
        self.attributes = attributes

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> tuple[BoundCall, Sequence[Array]]:
        if not any(array.size for array in out):
            return BoundCall(lambda: None), out
        return self.bind(*inputs, *out, **self.attributes), out

    def call(self, arguments: tuple[BoundCall, Sequence[Array]]) -> Any:
        arguments[0].run()
        return arguments

    def download(self, results: tuple[BoundCall, Sequence[Array]]) -> Any:
        bound, out = results
        return bound.fetch() if bound.fetch else tuple(out)


class BoundBackend(Backend):
    """`kernels` has a binder and the contracts for each operation."""

    def __init__(self, library: str, kernels: Mapping[str, tuple[Binder, Contract | Sequence[Contract]]]) -> None:
        self.library = library
        self.kernels = kernels

    def device(self) -> str:
        return self.library

    def supports(self, op: Operation) -> bool:
        return op.name in self.kernels

    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        return self.kernels[op.name][1]

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _BoundKernel(self.kernels[op.name][0], attributes)


def dense(*where: str, **keys: Any) -> Contract:
    """The contract of a kernel that is given pointers and shapes, but no strides."""
    return Contract(where=where, layouts="contiguous", **keys)
