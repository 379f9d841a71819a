"""What a Vulkan or CUDA driver says about its devices."""

import contextlib
import re
import sys
from dataclasses import dataclass

from opgauge import SetupError
from opgauge_iree.gpu import cuda, vulkan
from opgauge_iree.gpu.target import CUDA_ARCHITECTURES, SMALL_DEVICE, GpuTarget

_CURES = {
    "vulkan": "install your GPU's Vulkan driver, or Mesa's software one (Debian: mesa-vulkan-drivers libvulkan1)",
    "cuda": "it needs an NVIDIA GPU and its driver",
}
_KINDS = ("discrete-gpu", "integrated-gpu", "virtual-gpu", "other", "cpu")  # of Vulkan devices, best first
_SHUFFLE_AND_ARITHMETIC = 0x14  # among Vulkan's subgroup operations


@dataclass(frozen=True)
class Found:
    """One device. `report` is the text that IREE's driver prints about it, and then what we asked the driver."""

    driver: str
    id: int
    name: str
    report: str

    def _field(self, name: str) -> str:
        """What follows `name=` or `name: ` in the report, or nothing."""
        found = re.search(rf"(?<![\w-]){re.escape(name)}(?:=|: )(\S+)", self.report)
        return found[1] if found else ""

    @property
    def is_software(self) -> bool:
        return self._field("type") == "cpu"

    @property
    def shares_memory(self) -> bool:
        """Whether transfers need no staging buffer. An integrated GPU's do, since the host may not cache its memory."""
        return self.is_software

    @property
    def shortfall(self) -> str:
        """What it lacks of the Vulkan 1.3 that IREE needs."""
        return ", ".join(re.findall(r"^  missing: (.+)", self.report, re.MULTILINE))

    @property
    def rank(self) -> tuple[bool, int]:
        """The lowest is the default device."""
        kind = self._field("type")
        return bool(self.shortfall), _KINDS.index(kind if kind in _KINDS else "other")

    @property
    def memory(self) -> int:
        if total := self._field("total-memory"):
            return int(total)
        heaps = re.findall(r"\] size=(\d+) flags=0x(\w+)", self.report)
        return max((int(size) for size, flags in heaps if int(flags, 16) & 1), default=SMALL_DEVICE)  # device-local

    @property
    def buffer_bytes(self) -> int:
        """How much of one buffer a kernel can reach."""
        return int(self._field("maxStorageBufferRange") or sys.maxsize)

    @property
    def subgroup(self) -> int | None:
        """The size of a Vulkan device's subgroups, if they can reduce and the driver has no choice of sizes."""
        operations = int(self._field("operations") or "0", 16)
        size = self._field("minSubgroupSize")
        can_reduce = operations & _SHUFFLE_AND_ARITHMETIC == _SHUFFLE_AND_ARITHMETIC
        return int(size) if can_reduce and size == self._field("maxSubgroupSize") else None

    def targets(self) -> list[GpuTarget]:
        """What it can run, best first. IREE can't compile for sm_90 or sm_100, but those run sm_80's PTX."""
        if self.driver == "vulkan":
            return [GpuTarget("vulkan", self.memory, self.buffer_bytes, self.subgroup)]
        found = re.search(r"gpu-compute-capability: (\d+)\.(\d+)", self.report)
        capability = int(found[1]) * 10 + int(found[2]) if found else 0
        names = [name for name in reversed(CUDA_ARCHITECTURES) if int(name[3:]) <= capability]
        return [GpuTarget(name, self.memory) for name in names]

    def lacks(self, feature: str) -> bool:
        return self._field(feature) == "no"


def find_device(driver: str, wanted: str | None) -> Found:
    try:
        devices = _list_devices(driver)
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"{str(error).splitlines()[0].split('; ', 1)[-1]}; {_CURES[driver]}") from None
    if not devices:
        raise SetupError(f"the {driver} driver found no device; {_CURES[driver]}")
    return choose_device(devices, wanted)


def choose_device(devices: list[Found], wanted: str | None) -> Found:
    """By its position or a part of its name. Among several, the first of the best rank."""
    if wanted is None:
        matching = devices
    elif wanted.isdigit():
        matching = [device for position, device in enumerate(devices) if wanted == str(position)]
    else:
        matching = [device for device in devices if wanted.lower() in device.name.lower()]
    if not matching:
        listing = ", ".join(f"{position} {device.name}" for position, device in enumerate(devices))
        raise SetupError(f"no device is {wanted!r}; there are: {listing}")
    best = min(matching, key=lambda device: device.rank)
    if best.shortfall:
        raise SetupError(f"{best.name} lacks what IREE needs: {best.shortfall}")
    return best


def _list_devices(driver: str) -> list[Found]:
    import iree.runtime as rt

    if driver == "cuda":
        cuda.library()  # before IREE looks for it
    opened = rt.get_driver(driver)
    further = vulkan.further_reports() if driver == "vulkan" else {}
    devices = []
    for entry in opened.query_available_devices():
        id = entry["device_id"]
        report = opened.dump_device_info(id) + further.get(entry["path"].removeprefix("GPU-"), "")
        if driver == "cuda":
            with contextlib.suppress(RuntimeError):  # the size only chooses the tiles of a search
                report += f"- total-memory: {cuda.total_memory(id)} bytes\n"
        devices.append(Found(driver, id, entry["name"], report))
    return devices
