"""The one protocol behind conformance runs, timing and `opgauge.kernel`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgauge.dtypes import Array, DType
from opgauge.errors import SetupError
from opgauge.spec.functions import parameters_of
from opgauge.spec.model import Attributes, Inputs, Operation


class Kernel:
    """One operation, set up for some dtypes and attributes.

    The steps are separate so that a timer can leave transfers out. Only `call` has no default. Any step may
    refuse: ValueError for invalid arguments, NotImplementedError for valid ones that aren't supported.
    """

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        """Move the arrays to where the kernel runs, and return what `call` takes."""
        return inputs, out

    def call(self, arguments: Any) -> Any:
        """Start the kernel, and return what `download` takes. It may be called again with the same arguments."""
        raise TypeError(f"{type(self).__name__} must define call()")

    def synchronize(self) -> None:
        """Wait until the kernel has finished."""

    def download(self, results: Any) -> Any:
        """The outputs on the host: the arrays of `out`, filled, or new ones. A tuple if there are several."""
        return results

    def run(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        """All four steps."""
        results = self.call(self.upload(inputs, out))
        self.synchronize()
        return self.download(results)

    def specialize(self, inputs: Inputs, out: Sequence[Array]) -> Callable[[Inputs, Sequence[Array]], Any]:
        """`run`, for arrays with the shapes, dtypes and strides of these. A chance to plan only once."""
        return self.run


class Backend:
    """A source of kernels. Making one must be cheap: import heavy libraries in its methods."""

    name: str
    default = False  # whether it runs when no backend is named
    worth_timing = True  # if not, benchmarks include it only when it is named
    on_host = True  # whether its kernels use this machine's CPUs and memory
    expected_failures: Path | None = None  # its owner's file of known failures
    variants: Mapping[str, Sequence[str]] = {}  # for each operation, the values of `variant` that an audit tries

    def configure(self, options: Mapping[str, str]) -> "Backend":
        """This backend with the options of `NAME:key=value,...`."""
        raise SetupError(f"the backend {self.name} takes no options")

    def unavailable(self) -> str | None:
        """Why it can't run here, and the cure; None if it can."""
        return None

    def device(self) -> str:
        """What runs the kernels, for reports."""
        return "host"

    def supports(self, op: Operation) -> bool:
        raise TypeError(f"{type(self).__name__} must define supports()")

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        """Do the set-up. `dtypes` has an entry for each input that is present."""
        raise TypeError(f"{type(self).__name__} must define prepare()")

    def compile(self, calls: Iterable[tuple[Operation, Inputs, Sequence[Array], Attributes]], path: Path) -> str:
        """Write what another machine needs to make these calls, and say what that is. The arrays hold no data."""
        raise SetupError(f"the backend {self.name} has nothing to compile ahead of time")


class FunctionKernel(Kernel):
    """A plain function in the calling convention."""

    def __init__(self, function: Callable[..., Any], attributes: Attributes) -> None:
        self.function, self.attributes = function, attributes
        self.takes_out = "out" in parameters_of(function)

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> Any:
        inputs, out = arguments
        if not self.takes_out:
            return self.function(*inputs, **self.attributes)
        destination = out[0] if len(out) == 1 else tuple(out)
        self.function(*inputs, **self.attributes, out=destination)
        return destination


class FunctionBackend(Backend):
    """Plain functions under the names of their operations."""

    def __init__(self, name: str, functions: Mapping[str, Any]) -> None:
        self.name, self.functions = name, functions

    def supports(self, op: Operation) -> bool:
        return callable(self.functions.get(op.name))

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return FunctionKernel(self.functions[op.name], attributes)


def dtypes_of(op: Operation, inputs: Inputs) -> dict[str, DType]:
    return {t.name: array.dtype for t, array in zip(op.inputs, inputs, strict=True) if array is not None}
