"""What differs between NumPy and PyTorch: their arrays, their modules, and how the model of arithmetic runs them."""

import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.dtypes import Array, as_array, is_float, is_native
from opgauge.dtypes import is_tensor as is_tensor
from opgauge.errors import SetupError
from opgauge.rounding import ranking  # noqa: F401 - it adds a rule for sorting
from opgauge.rounding.arithmetic import Arithmetic, Sum, U
from opgauge.rounding.formula import run_traced
from opgauge.rounding.levels import ACCURATE
from opgauge.rounding.namespace import Namespace
from opgauge.rounding.tally import Tally, TooCostly
from opgauge.rounding.traced import Traced, plain

Function = Callable[..., Any]
Invoke = Callable[[Function, Sequence[Any]], list[Any]]  # calls a function with flat arrays, and gives flat outputs


def is_module(item: Any) -> bool:
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].nn.Module)


def is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | Traced) or is_tensor(item)


def is_complex(item: Any) -> bool:
    return bool(item.is_complex()) if is_tensor(item) else is_array(item) and item.dtype.kind == "c"


def as_pairs(item: Any) -> Any:
    """Complex numbers as pairs along a last axis. Anything else stays as it is."""
    if not is_complex(item):
        return item
    if is_tensor(item):
        return sys.modules["torch"].view_as_real(item.resolve_conj())
    return np.stack([item.real, item.imag], -1)


def to_numpy(item: Any) -> Array:
    """It may share the item's memory. A complex number becomes a pair along a last axis."""
    try:
        return as_array(plain(as_pairs(item)))
    except ValueError as error:
        raise SetupError(str(error)) from None


def to_tensor(array: Array) -> Any:
    """On the CPU, in the array's own memory."""
    torch = sys.modules["torch"]
    bits = array if is_native(array.dtype) else array.view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


class NumPy:
    device: str | None = None

    def copy_of(self, array: Array) -> Any:
        return np.array(array, order="C")

    def random_state(self) -> Array:
        """NumPy's generators belong to their users, so there is none to watch."""
        return np.empty(0)

    def safely(self) -> contextlib.AbstractContextManager[Any]:
        """Around a call whose data the function may not be made for."""
        return np.errstate(all="ignore")

    def strictly(self) -> contextlib.AbstractContextManager[Any]:
        """Around a call whose shapes may not fit together."""
        return contextlib.nullcontext()

    def in_float64(
        self, invoke: Invoke, function: Function, arrays: Sequence[Array], arithmetic: Arithmetic | None, tally: Tally
    ) -> list[Array]:
        """The outputs in the model's arithmetic, or with no rounding."""
        wide = [np.array(array, np.float64 if is_float(array.dtype) else None) for array in arrays]
        if arithmetic is None:
            return [*map(to_numpy, invoke(function, wide))]

        def flat(*traced: Traced) -> list[Any]:
            return invoke(Namespace(arithmetic).stand_in(function), traced)

        outputs = run_traced(flat, wide, {}, arithmetic)
        arithmetic.lost_track |= any(not isinstance(y, Traced) and is_float(y.dtype) and y.size for y in outputs)
        return [*map(to_numpy, outputs)]

    def measure(self, invoke: Invoke, function: Function, arrays: Sequence[Array], tally: Tally) -> str:
        """Count one run. Gives the place where the model lost track of it, if it did."""
        tally.count("inputs", sum(array.size for array in arrays))
        if isinstance(function, types.FunctionType):
            tally.steps |= {*function.__code__.co_names}
        arithmetic = _Counting(tally)
        try:
            self.in_float64(invoke, function, arrays, arithmetic, tally)
        except TooCostly:
            raise
        except Exception as error:
            self.in_float64(invoke, function, arrays, None, tally)  # If that works, it only needs real ndarrays.
            return _place_in(traceback.extract_tb(error.__traceback__))
        return arithmetic.lost_at


class Torch:
    def __init__(self, device: str) -> None:
        self.device: str | None = device

    def copy_of(self, array: Array) -> Any:
        return to_tensor(np.array(array, order="C"))

    def random_state(self) -> Array:
        return to_numpy(sys.modules["torch"].get_rng_state())

    def safely(self) -> contextlib.AbstractContextManager[Any]:
        from opgauge.rounding.torch_run import CheckedIndices

        return contextlib.nullcontext() if self.device == "cpu" else CheckedIndices()

    def strictly(self) -> contextlib.AbstractContextManager[Any]:
        """Fused attention doesn't check that there are as many values as keys."""
        from opgauge.rounding.torch_run import unfused

        return unfused()

    def in_float64(
        self, invoke: Invoke, function: Function, arrays: Sequence[Array], arithmetic: Arithmetic | None, tally: Tally
    ) -> list[Array]:
        from opgauge.rounding.torch_run import ShadowRun

        tensors = [*map(self.copy_of, arrays)]
        with self.safely():
            return ShadowRun(arithmetic, tally).evaluate(lambda: invoke(function, tensors))

    def measure(self, invoke: Invoke, function: Function, arrays: Sequence[Array], tally: Tally) -> str:
        self.in_float64(invoke, function, arrays, None, tally)
        return ""


def parameters_of_module(function: Any) -> dict[str, Any]:
    """What a module has learnt: its parameters, and the running statistics of its norms."""
    if not is_module(function):
        return {}
    statistics = {name: buffer for name, buffer in function.named_buffers() if ".running_" in f".{name}"}
    return dict(function.named_parameters()) | statistics


def call_module(module: Any, state: Mapping[str, Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """With other parameters. Its buffers are copies, since a call may change them."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if name not in state}
    statistics = {name: tensor.clone() for name, tensor in state.items() if ".running_" in f".{name}"}
    given = {**buffers, **state, **statistics}
    if not given:
        return module(*arguments, **keywords)
    return sys.modules["torch"].func.functional_call(module, given, tuple(arguments), dict(keywords))


def gradient_mode(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    return sys.modules["torch"].set_grad_enabled(is_on) if "torch" in sys.modules else contextlib.nullcontext()


class _Counting(Arithmetic):
    """Counts a NumPy function's steps, and notes where its values first leave the traced arrays."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.lost_at = ""
        super().__init__(ACCURATE, U, None, 0, {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lost_track" and value and not self.lost_at:
            self.lost_at = _place_in(traceback.extract_stack())
        super().__setattr__(name, value)

    def total(self, sum: Sum) -> Array:
        self.tally.count("sum", float(sum.value.size * (1 + np.max(sum.count, initial=0) / 48)))
        return super().total(sum)

    def _scaled(self, y: Array, error: float) -> Array:
        self.tally.count("elementwise", np.size(y))
        return y


def _place_in(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is neither ours nor a library's."""
    ours = str(Path(__file__).parents[1])
    own = [frame for frame in frames if not frame.filename.startswith(ours) and "site-packages" not in frame.filename]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}: {own[-1].line}" if own else "a library's code"
