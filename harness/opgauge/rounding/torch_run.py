"""Runs a PyTorch function with a float64 shadow beside each of its tensors.

The function itself runs as it always does, on its own device and in its own dtypes, so its branches, views, writes
and backward pass all work. Each step is then done again on the shadows, in the model's arithmetic. Integers have no
shadow: they are overwritten with what the shadows give, so that every decision follows the float64 values.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opgauge.dtypes import DTYPES, Array
from opgauge.rounding import torch_steps
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.tally import Tally, Unmodelled
from opgauge.rounding.torch_steps import Step, is_real_or_complex, map_tensors, tensors_in

_SIXTEEN_BITS = {torch.float16: DTYPES["float16"], torch.bfloat16: DTYPES["bfloat16"]}
_WAYS_OUT = ("numpy", "__array__", "data_ptr", "__dlpack__")


@dataclass
class _Shadow:
    """Of one storage, so that views share it as they share their memory."""

    values: Any  # flat float64, before the rounding to the storage's own type
    is_exact: bool  # no step has moved them
    fits: bool  # they are all values of the storage's own type


class ShadowRun(TorchDispatchMode):  # type: ignore[misc]
    """One run. With no `arithmetic`, nothing is rounded."""

    def __init__(self, arithmetic: Arithmetic | None, tally: Tally) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.tally = tally
        self._shadows = weakref.WeakKeyDictionary[Any, _Shadow]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else the first step imports PyTorch's compiler, which takes seconds."""
        return False

    def evaluate(self, function: Callable[[], Sequence[Any]]) -> list[Array]:
        """The shadows of the tensors that the function returns."""
        with unfused(), _Sealed() if self.tally.is_watchful else contextlib.nullcontext(), self:
            outputs = function()
        return [self._wide(output.detach()).numpy(force=True) for output in outputs]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = torch_steps.kind_of(op)
        if kind.shares_memory:
            if op is torch.ops.aten.view.dtype and args[1] != args[0].dtype:
                self._settle(args[0])
            return op(*args, **kwargs)
        if kind.decomposition:
            with self:
                if (result := kind.decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        if kind.is_random and torch_steps.named(op, args, kwargs).get("training", True):
            return self._draw(op, args, kwargs)
        if kind.is_blank:
            return op(*args, **kwargs)
        return self._step(op, kind, args, kwargs)

    def _draw(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Random numbers are taken as they come, which is sound if the function seeds them itself."""
        self.tally.random_step = self.tally.random_step or str(op)
        for tensor in filter(is_real_or_complex, tensors_in((args, kwargs))):
            self._settle(tensor)
        return op(*args, **kwargs)

    def _step(self, op: Any, kind: torch_steps.Kind, args: Any, kwargs: Mapping[str, Any]) -> Any:
        floats = [tensor for tensor in tensors_in((args, kwargs)) if is_real_or_complex(tensor)]
        shadows = [self._shadow(tensor) for tensor in floats]  # before the step can write over them
        written: Any = args[0] if kind.is_in_place else kwargs.get("out")
        before = written.to("cpu", copy=True) if kind.is_in_place and not is_real_or_complex(written) else None
        result = op(*args, **kwargs)
        # The other results of an embedding bag are notes for its backward pass, which differ by dtype.
        results = list(tensors_in(result))[: 1 if kind.name.startswith("_embedding_bag") else None]
        if not floats and not any(map(is_real_or_complex, results)):
            return result
        self.tally.count(kind.name, torch_steps.work_of(kind, floats, results))
        is_move = kind.is_move and torch_steps.only_moves(floats, results)

        def operand(tensor: Any) -> Any:
            if tensor is written and before is not None:
                return before
            wide = self._wide(tensor) if is_move else self._read(tensor)
            return wide.clone() if tensor is written else wide

        step = Step(op, kind, map_tensors(args, operand), map_tensors(kwargs, operand), floats, results)
        step.is_exact = all(shadow.is_exact for shadow in shadows)
        try:
            values = step.compute() if is_move or not self.arithmetic else torch_steps.noisy(step, self.arithmetic)
            if not results:  # It gives a Python number, as `item` does.
                return values
            fits = is_move and bool(floats) and all(shadow.fits for shadow in shadows)
            fits = fits and kind.name not in torch_steps.BRING_NUMBERS and len({t.dtype for t in floats + results}) == 1
            for tensor, value in zip(results, tensors_in(values), strict=False):
                self._write(tensor, value, step.is_exact, fits)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Unmodelled(f"can't be computed in float64 at its step {op}: {error}") from error
        return result

    def _shadow(self, tensor: Any) -> _Shadow:
        if tensor.layout != torch.strided:
            raise Unmodelled(f"has a step on a tensor of layout {tensor.layout}")
        storage = tensor.untyped_storage()
        if (shadow := self._shadows.get(storage)) is None:
            shadow = self._shadows[storage] = _Shadow(_flat(tensor).to("cpu", torch.float64, copy=True), True, True)
        return shadow

    def _wide(self, tensor: Any) -> Any:
        """The view of the shadow that matches the tensor."""
        if not is_real_or_complex(tensor):
            return tensor.cpu()
        values = self._shadow(tensor).values
        if tensor.is_complex():
            values = values.view(torch.complex128)
        view = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return torch._neg_view(view) if tensor.is_neg() else view

    def _read(self, tensor: Any) -> Any:
        """A 16-bit value is rounded when a step reads it, so that an output's last rounding is left to its bound."""
        wide = self._wide(tensor)
        if not self.arithmetic or tensor.dtype not in _SIXTEEN_BITS or self._shadow(tensor).fits:
            return wide
        return torch.as_tensor(self.arithmetic.stored(wide.numpy(force=True), _SIXTEEN_BITS[tensor.dtype]))

    def _write(self, tensor: Any, value: Any, is_exact: bool, fits: bool) -> None:
        if tensor.shape != value.shape:
            raise ValueError("the shape of its result depends on rounding")
        if not is_real_or_complex(tensor):
            tensor.copy_(value)
            return
        if tensor.itemsize == 1:  # A conversion to 8 bits is the point of a function, and no shortcut.
            value = value.to(tensor.dtype)
        storage = tensor.untyped_storage()
        length = storage.nbytes() // _real_type(tensor).itemsize
        shadow = self._shadows.get(storage)
        if shadow is None or len(shadow.values) < length:
            shadow = self._shadows[storage] = _Shadow(torch.empty(length, dtype=torch.float64), True, True)
        shadow.is_exact &= is_exact
        shadow.fits &= fits
        self._wide(tensor).copy_(value)

    def _settle(self, tensor: Any) -> None:
        """Round the shadow into the tensor itself, for a step that takes its very bits."""
        if shadow := self._shadows.pop(tensor.untyped_storage(), None):
            _flat(tensor).copy_(shadow.values)


def _real_type(tensor: Any) -> Any:
    return tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype


def _flat(tensor: Any) -> Any:
    """All of its storage, as real numbers."""
    return torch.empty(0, dtype=_real_type(tensor), device=tensor.device).set_(tensor.untyped_storage())


class CheckedIndices(TorchDispatchMode):  # type: ignore[misc]
    """Tries a step with indices on the CPU first. There a bad index raises, where on a GPU it ends the context."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_steps.kind_of(op).name.startswith(("index", "gather", "scatter", "embedding", "nll_loss", "take")):
            on_cpu = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), (args, kwargs or {}))
            op(*on_cpu[0], **on_cpu[1])
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Attention and cuDNN's layers as their separate steps."""
    with sdpa_kernel(SDPBackend.MATH), contextlib.ExitStack() as restore:
        restore.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        restore.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
        torch.backends.mha.set_fastpath_enabled(False)
        torch._C._set_cudnn_enabled(False)  # `cudnn.flags` would reset every other flag too.
        yield


class _Sealed(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notices where values leave PyTorch, since no shadow can follow them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WAYS_OUT and is_real_or_complex(args[0]) and math.prod(args[0].shape):
            raise Unmodelled(f"takes its values out of PyTorch in its step Tensor.{name}()")
        return function(*args, **kwargs or {})
