"""The IREE backends, as the harness sees them."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import opgauge
from opgauge import Array, Attributes, DType, Inputs, Kernel, Operation, SetupError
from opgauge_iree import cache
from opgauge_iree.bundle import Bundle, write_bundle
from opgauge_iree.copying import CopyingKernel, CopyingOnHost, with_blanks
from opgauge_iree.cpu import isa
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.gpu.discovery import find_device
from opgauge_iree.gpu.target import CUDA_ARCHITECTURES, GpuTarget
from opgauge_iree.kernels import PLANNERS
from opgauge_iree.plan import Plan
from opgauge_iree.process import setting_up
from opgauge_iree.target import Binaries, Device, Target
from opgauge_specs import is_built_in

_MAX_THREADS = 64  # in one of IREE's pools


def plan_call(
    target: Target,
    op: Operation,
    inputs: Inputs,
    out: Sequence[Array],
    attributes: Attributes,
    precision: Sequence[str] = (),
) -> Plan:
    op.validate(inputs, attributes, out)  # kernels trust their sizes, so nothing may get past this
    if not all(array.flags.writeable for array in out):
        raise ValueError("out is read-only")
    names = [tensor.name for tensor in (*op.inputs, *op.outputs)]
    copied: set[int] = set()
    while True:  # a copy can change the schedule, and with it the layouts that the other arrays may have
        plan = target.new_plan(names, with_blanks([*inputs, *out], copied))
        plan.precision = precision
        PLANNERS[op.name](plan, *plan.arrays, **attributes)
        if not plan.unreadable:
            plan.copied = copied
            return plan
        copied |= plan.unreadable


class IreeKernel(Kernel):
    """Plans the call once it sees the arrays, and hands the rest to the device's kernel for that plan."""

    def __init__(
        self, device: Device, op: Operation, attributes: Attributes, on_host: bool, precision: Sequence[str]
    ) -> None:
        self.precision = precision
        self.device = device
        self.op = op
        self.attributes = attributes
        self._copying = CopyingOnHost if on_host else CopyingKernel
        self._latest: tuple[Any, Kernel] | None = None

    def _load(self, inputs: Inputs, out: Sequence[Array]) -> Kernel:
        key = [None if a is None else (a.shape, a.strides, a.dtype) for a in (*inputs, *out)]
        if not (latest := self._latest) or latest[0] != key:
            plan = plan_call(self.device.target, self.op, inputs, out, self.attributes, self.precision)
            with setting_up:
                kernel = self.device.load(plan)
            self._latest = latest = key, self._copying(kernel, plan.copied) if plan.copied else kernel
        return latest[1]

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        kernel = self._load(inputs, out)
        return kernel, kernel.upload(inputs, out)

    def call(self, arguments: Any) -> Any:
        kernel, uploaded = arguments
        return kernel, kernel.call(uploaded)  # which returns only when the device is done

    def download(self, results: Any) -> Any:
        kernel, finished = results
        return kernel.download(finished)

    def specialize(self, inputs: Inputs, out: Sequence[Array]) -> Callable[[Inputs, Sequence[Array]], Any]:
        return self._load(inputs, out).run


class IreeBackend(opgauge.Backend, ABC):
    expected_failures = Path(__file__).with_name("known.expected.yaml")
    option_names: tuple[str, ...]
    target_names: tuple[str, ...]
    options: Mapping[str, str] = {}

    @abstractmethod
    def target(self, name: str | None) -> Target:
        """The named target, or the usual one, to compile for."""

    @abstractmethod
    def open(self, name: str | None) -> Device:
        """A device for the named target, or for the best that runs here. SetupError if there is none."""

    def configure(self, options: Mapping[str, str]) -> "IreeBackend":
        for key in options.keys() - {*self.option_names}:
            raise SetupError(f"{self.name} has no option {key!r}; it has: {', '.join(self.option_names)}")
        if options.get("target", self.target_names[0]) not in self.target_names:
            raise SetupError(f"{self.name} has no target {options['target']!r}; it has: {', '.join(self.target_names)}")
        configured = copy.copy(self)
        configured.options = options
        return configured

    @functools.cached_property
    def _bundle(self) -> Bundle | None:
        return Bundle(Path(self.options["bundle"]), self.name) if "bundle" in self.options else None

    def binaries(self, target: Target) -> Binaries:
        return self._bundle.binary if self._bundle else functools.partial(cache.compiled, target)

    @property
    def opened(self) -> Device:
        with setting_up:
            return self._opened

    @functools.cached_property
    def _opened(self) -> Device:
        name = self.options.get("target")
        if not self._bundle and not cache.has_compiler():
            raise SetupError(f"install iree-base-compiler, or name a bundle: {self.name}:bundle=FILE")
        if self._bundle and name not in (None, self._bundle.target):
            raise SetupError(f"{self._bundle.path} is for {self._bundle.target}, not {name}")
        return self.open(self._bundle.target if self._bundle else name)

    def unavailable(self) -> str | None:
        try:
            return self.opened.failure()  # using it is the only sure test
        except SetupError as error:
            return str(error)

    @property
    def worth_timing(self) -> bool:  # type: ignore[override]
        return not self.opened.is_software

    def device(self) -> str:
        return self.opened.description

    def supports(self, op: Operation) -> bool:
        return is_built_in(op) and op.name in PLANNERS

    def contract(self, op: Operation) -> opgauge.Contract:
        return opgauge.Contract(precision="accurate")

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return IreeKernel(self.opened, op, attributes, self.on_host, self.precision_option)

    def compile(self, calls: Iterable[tuple[Operation, Inputs, Sequence[Array], Attributes]], path: Path) -> str:
        if not cache.has_compiler():
            raise SetupError("compiling needs iree-base-compiler")
        target = self.target(self.options.get("target"))
        # Only `int8` has kernels of its own, and a bundle serves any level.
        plans = (plan_call(target, *call, precision) for call in calls for precision in ((), ("int8",)))
        programs = [launch.program for plan in plans for launch in plan.launches]
        return f"{write_bundle(path, self.name, target, programs)} programs for {target.name}"


class CpuBackend(IreeBackend):
    name = "iree-cpu"
    default = True
    option_names = ("target", "threads", "bundle")
    target_names = ("host", *isa.ISAS)

    def target(self, name: str | None) -> CpuTarget:
        threads = self.options.get("threads", str(opgauge.cpu_count()))
        if not (threads.isdecimal() and 0 < int(threads) <= 4096):
            raise SetupError(f"threads must be a whole number from 1 to 4096, not {threads!r}")
        return CpuTarget(isa.ISAS.get(name or "") or isa.host(), min(int(threads), _MAX_THREADS))

    def open(self, name: str | None) -> Device:
        from opgauge_iree.cpu.device import CpuDevice

        target = self.target(name)
        if reason := isa.missing(target.isa):
            raise SetupError(f"{target.name} can't run here: {reason}; `opgauge compile` can still make a bundle")
        return CpuDevice(target, self.binaries(target))


class GpuBackend(IreeBackend):
    option_names = ("target", "device", "bundle")
    on_host = False

    def __init__(self, driver: str, target_names: tuple[str, ...]) -> None:
        self.name = f"iree-{driver}"
        self.driver = driver
        self.target_names = target_names

    def target(self, name: str | None) -> GpuTarget:
        return GpuTarget(name or self.target_names[-1])

    def open(self, name: str | None) -> Device:
        from opgauge_iree.gpu.device import GpuDevice

        found = find_device(self.driver, self.options.get("device"))
        for target in found.targets():
            if name in (None, target.name):
                try:
                    return GpuDevice(found, target, self.binaries(target))
                except RuntimeError as error:
                    raise SetupError(f"{found.name} can't be opened: {error}") from None
        raise SetupError(f"{found.name} is older than {name or self.target_names[0]}")


def _backends() -> list[IreeBackend]:
    return [CpuBackend(), GpuBackend("vulkan", ("vulkan",)), GpuBackend("cuda", CUDA_ARCHITECTURES)]


@opgauge.hookimpl
def opgauge_backends() -> Sequence[opgauge.Backend]:
    return _backends()


@opgauge.hookimpl
def opgauge_file_types() -> Mapping[str, Callable[[Path, Mapping[str, str]], opgauge.Backend]]:
    return {".mlir": _load_mlir}


def _load_mlir(path: Path, options: Mapping[str, str]) -> opgauge.Backend:
    """The option `on` names the backend that compiles and runs it, and the others are that backend's."""
    if not cache.has_compiler():
        raise SetupError("an MLIR file needs iree-base-compiler")
    from opgauge_iree.mlir_file import MlirFile

    hosts, others = {backend.name: backend for backend in _backends()}, dict(options)
    if (name := others.pop("on", "iree-cpu")) not in hosts:
        raise SetupError(f"an MLIR file can't run on {name!r}; it runs on: {', '.join(hosts)}")
    return MlirFile(path, hosts[name].configure(others))
