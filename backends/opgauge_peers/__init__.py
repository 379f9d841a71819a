"""Real libraries as backends, one thin file each. A library is imported only when its backend is used.

An adapter calls the library's own kernels. Where the library defines something else, the adapter converts
exactly, or refuses. Invalid arguments are refused from the spec, since each library has rules of its own.
A library's limits and its deliberate trade-offs are in its contracts. Its expected failures are real faults.
"""

import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import opgauge
from opgauge import Array, Attributes, Backend, Contract, DType, Inputs, Kernel, Operation
from opgauge_specs import is_built_in

# The module that each peer needs.
LIBRARIES = {
    "torch": "torch",
    "faiss": "faiss",
    "jax": "jax",
    "xnnpack": "ai_edge_litert",
    "ggml": "ggml",
    "onnxruntime": "onnxruntime",
    "simsimd": "simsimd",
    "plain-numpy": "numpy",
}
_ONLY_ON_A_CPU = ("xnnpack", "ggml", "onnxruntime", "simsimd")


class Peer(Backend):
    """Stands in for the backend that the module `opgauge_peers.NAME_peer` makes."""

    def __init__(self, name: str, library: str, options: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.library = library
        self.options = options or {}
        self.expected_failures = Path(__file__).with_name(f"{name}.expected.yaml")

    @functools.cached_property
    def _real(self) -> Backend:
        device = self.options.get("device", "auto")
        if self.name in _ONLY_ON_A_CPU and device not in ("auto", "cpu"):
            raise opgauge.SetupError(f"{self.name} runs only on a CPU")
        module = importlib.import_module(f"{__name__}.{self.name.replace('-', '_')}_peer")
        backend: Backend = module.make_backend(device)
        backend.precision_option = self.precision_option
        return backend

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self._real.on_host

    def configure(self, options: Mapping[str, str]) -> Backend:
        for key in options.keys() - {"device"}:
            raise opgauge.SetupError(f"{self.name} has no option {key!r}; it has: device, precision")
        return Peer(self.name, self.library, options)

    def unavailable(self) -> str | None:
        if not importlib.util.find_spec(self.library):
            return f"{self.library} is not installed; install opgauge with its extra [{self.name}]"
        return self._real.unavailable()

    def device(self) -> str:
        return self._real.device()

    def supports(self, op: Operation) -> bool:
        return is_built_in(op) and self._real.supports(op)

    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        return self._real.contract(op)

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _Validated(op, attributes, self._real.prepare(op, dtypes, attributes))


class _Validated(Kernel):
    def __init__(self, op: Operation, attributes: Attributes, kernel: Kernel) -> None:
        self.op = op
        self.attributes = attributes
        self.kernel = kernel

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        self.op.validate(inputs, self.attributes)
        return self.kernel.upload(inputs, out)

    def call(self, arguments: Any) -> Any:
        return self.kernel.call(arguments)

    def synchronize(self) -> None:
        self.kernel.synchronize()

    def download(self, results: Any) -> Any:
        return self.kernel.download(results)


@opgauge.hookimpl
def opgauge_backends() -> list[Backend]:
    return [Peer(name, library) for name, library in LIBRARIES.items()]
