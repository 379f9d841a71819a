"""Functions of PyTorch tensors, with the transfers and the waiting done for them."""

import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgauge.backend import FunctionBackend, FunctionKernel, Kernel
from opgauge.dtypes import DTYPES, Array, DType, bits_of
from opgauge.guard_window import surroundings
from opgauge.spec.model import Attributes, Inputs


@dataclass
class _Transfer:
    inputs: list[Any]
    out: list[Any]
    copies: list[tuple[Array, Any]]  # host memory, and the device's copy to bring back
    in_place: list[tuple[Array, Any]]  # the same for the inputs that outputs are written over
    out_dtypes: list[DType]


class TensorKernel(Kernel):
    def __init__(self, function: Callable[..., Any], attributes: Attributes, device: str) -> None:
        import torch

        self.torch = torch
        self.device = torch.device(device)
        self.function = FunctionKernel(function, attributes)
        self.shares_memory = self.device.type == "cpu"

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> _Transfer:
        copies: list[tuple[Array, Any]] = []
        if self.device.index is not None and not self.shares_memory:
            # Triton and extensions launch on the current device, wherever their tensors are.
            self.torch.accelerator.set_device_index(self.device.index)
        sent = {id(array): self._send(array, copies) for array in inputs if array is not None}
        in_place = [(array, sent[id(array)]) for array in out if id(array) in sent and not self.shares_memory]
        if self.function.takes_out:
            sent |= {id(array): self._send(array, copies) for array in out if id(array) not in sent}
        tensors = [None if array is None else sent[id(array)] for array in inputs]
        destinations = [sent[id(array)] for array in out if self.function.takes_out]
        return _Transfer(tensors, destinations, copies, in_place, [array.dtype for array in out])

    def call(self, arguments: _Transfer) -> tuple[_Transfer, Any]:
        return arguments, self.function.call((arguments.inputs, arguments.out))

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            self.torch.accelerator.synchronize(self.device)

    def download(self, results: tuple[_Transfer, Any]) -> Any:
        transfer, result = results
        for memory, copy in transfer.copies:
            memory[...] = copy.cpu().numpy()
        for array, tensor in transfer.in_place:
            array[...] = self._fetch(tensor, array.dtype)
        if isinstance(result, tuple | list):
            return tuple(map(self._fetch, result, itertools.chain(transfer.out_dtypes, itertools.repeat(None))))
        return self._fetch(result, next(iter(transfer.out_dtypes), None))

    def _send(self, array: Array, copies: list[tuple[Array, Any]]) -> Any:
        if (dtype := getattr(self.torch, "uint8" if _is_codes(array.dtype) else array.dtype.name, None)) is None:
            raise NotImplementedError(f"PyTorch has no {array.dtype.name}")
        if not self.shares_memory and array.size and (around := surroundings(array)):
            # The guard bytes go there and back too, so that overruns and changed inputs show as on the host.
            memory, offset = around
            copies.append((memory, copy := self.torch.from_numpy(memory).to(self.device, copy=True)))
            elements = copy[offset : offset + (len(memory) - offset) // array.itemsize * array.itemsize].view(dtype)
            return elements.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])
        bits = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")  # such as bfloat16
        return self.torch.from_numpy(bits).view(dtype).to(self.device, copy=not self.shares_memory)

    def _fetch(self, tensor: Any, wanted: DType | None) -> Any:
        if not isinstance(tensor, self.torch.Tensor):
            return tensor  # the harness says what is wrong with it
        is_codes = wanted is not None and _is_codes(wanted) and tensor.dtype == self.torch.uint8
        dtype = wanted if is_codes else DTYPES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is not None and dtype.isbuiltin != 1:
            return tensor.detach().view(getattr(self.torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)
        return tensor.numpy(force=True)


def _is_codes(dtype: DType) -> bool:
    """PyTorch has float4 only in packed pairs, so such an array goes as uint8, with one code in each byte."""
    return bits_of(dtype) < 8


class TensorBackend(FunctionBackend):
    """Functions that take and give tensors on one device. `auto` is the accelerator, if there is one."""

    def __init__(self, name: str, functions: Mapping[str, Any], device: str = "auto") -> None:
        super().__init__(name, functions)
        self.wanted = device

    @property
    def torch_device(self) -> str:
        import torch

        if self.wanted != "auto":
            return self.wanted
        return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.torch_device.startswith("cpu")

    def unavailable(self) -> str | None:
        if not importlib.util.find_spec("torch"):
            return "PyTorch is not installed: pip install torch"
        import torch

        try:
            torch.zeros(1, device=self.torch_device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            return f"PyTorch can't use the device {self.torch_device}: {str(error).splitlines()[0]}"
        return None

    def device(self) -> str:
        import torch

        name = self.torch_device
        return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(name) if name.startswith('cuda') else name}"

    def kernel_of(self, function: Callable[..., Any], attributes: Attributes) -> Kernel:
        return TensorKernel(function, attributes, self.torch_device)
