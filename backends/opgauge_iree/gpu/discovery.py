"""What a Vulkan or CUDA driver says about its devices."""

import re
from dataclasses import dataclass

from opgauge import SetupError
from opgauge_iree.gpu.target import CUDA_ARCHITECTURES, SMALL_DEVICE, GpuTarget

_CURES = {
    "vulkan": "install your GPU's Vulkan driver, or Mesa's software one (Debian: mesa-vulkan-drivers libvulkan1)",
    "cuda": "it needs an NVIDIA GPU and its driver",
}
_VULKAN_FEATURES = {1: ("storageBuffer8BitAccess", "shaderInt8"), 2: ("storageBuffer16BitAccess",)}


@dataclass(frozen=True)
class Found:
    """One device. `report` is the text that IREE's driver prints about it."""

    driver: str
    id: int
    name: str
    report: str

    @property
    def is_software(self) -> bool:
        return bool(re.search(r"^type: cpu$", self.report, re.MULTILINE))

    @property
    def shares_memory(self) -> bool:
        """With the host, so that transfers need no staging buffer."""
        return bool(re.search(r"^type: (cpu|integrated)", self.report, re.MULTILINE))

    @property
    def memory(self) -> int:
        if total := re.search(r"memory-total-global-memory-size: (\d+) MB", self.report):
            return int(total[1]) << 20
        heaps = re.findall(r"\] size=(\d+) flags=0x(\w+)", self.report)
        return max((int(size) for size, flags in heaps if int(flags, 16) & 1), default=SMALL_DEVICE)  # device-local

    def targets(self) -> list[GpuTarget]:
        """What it can run, best first. IREE can't compile for sm_90 or sm_100, but those run sm_80's PTX."""
        if self.driver == "vulkan":
            return [GpuTarget("vulkan", self.memory)]
        found = re.search(r"gpu-compute-capability: (\d+)\.(\d+)", self.report)
        capability = int(found[1]) * 10 + int(found[2]) if found else 0
        names = [name for name in reversed(CUDA_ARCHITECTURES) if int(name[3:]) <= capability]
        return [GpuTarget(name, self.memory) for name in names]

    def lacks(self, itemsize: int) -> str | None:
        return next((f for f in _VULKAN_FEATURES.get(itemsize, ()) if f"{f}=no" in self.report), None)


def find_device(driver: str, wanted: str | None) -> Found:
    """By its position or a part of its name; by default the first that isn't a software one."""
    import iree.runtime as rt

    try:
        opened = rt.get_driver(driver)
        listed = [(entry["device_id"], entry["name"]) for entry in opened.query_available_devices()]
        devices = [Found(driver, id, name, opened.dump_device_info(id)) for id, name in listed]
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"{str(error).splitlines()[0].split('; ', 1)[-1]}; {_CURES[driver]}") from None
    if not devices:
        raise SetupError(f"the {driver} driver found no device; {_CURES[driver]}")
    if wanted is None:
        return min(devices, key=lambda device: device.is_software)
    for position, device in enumerate(devices):
        if wanted == str(position) or (not wanted.isdigit() and wanted.lower() in device.name.lower()):
            return device
    raise SetupError(
        f"no device is {wanted!r}; there are: " + ", ".join(f"{i} {d.name}" for i, d in enumerate(devices))
    )
