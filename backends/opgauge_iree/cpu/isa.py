"""The instruction sets that kernels are compiled for, and which of them this host can run."""

import importlib
import platform
from dataclasses import dataclass
from pathlib import Path

from opgauge import cpu_name


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    cpu: str  # LLVM's name
    features: frozenset[str]  # NumPy's names for what the host must have
    register_bytes: int
    registers: int
    llvm_features: str = ""
    maker: str = ""  # on whose processors alone it is the default


_CPU_INFO = Path("/proc/cpuinfo")
_V2 = frozenset({"SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT"})
_V3 = _V2 | {"AVX", "AVX2", "FMA3", "F16C"}
_V4 = _V3 | {"AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL"}
_VBMI = _V4 | {"AVX512VBMI"}

# Best last.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("x86-64", "x86_64", "x86-64", frozenset(), 16, 16),
        Isa("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16),
        Isa("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16),
        Isa("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32),
        Isa("x86-64-v4-vbmi", "x86_64", "x86-64-v4", _VBMI, 64, 32, "+avx512vbmi"),
        # The dot product of bfloat16 pairs is twice as fast as float32 on Zen 4. That can't be assumed of Intel's.
        Isa("x86-64-v4-bf16", "x86_64", "x86-64-v4", _VBMI | {"AVX512BF16"}, 64, 32, "+avx512vbmi,+avx512bf16", "AMD"),
        Isa("aarch64", "aarch64", "generic", frozenset(), 16, 32),
    )
}


def _host_features() -> set[str]:
    # NumPy asks the processor, and also whether the operating system saves the wide registers.
    answers = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    present = {feature for feature, is_present in answers.items() if is_present}
    # NumPy 2.0 doesn't ask about bfloat16, but Linux does.
    if "AVX512BF16" not in answers and _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split():
        present.add("AVX512BF16")
    return present


def missing(isa: Isa) -> str | None:
    """What this host lacks to run `isa`."""
    if isa.architecture != (machine := platform.machine().replace("arm64", "aarch64")):
        return f"it is for {isa.architecture}, and this host is {machine}"
    lacking = sorted(isa.features - _host_features())
    return f"this host has no {', '.join(lacking)}" if lacking else None


def host() -> Isa:
    """The best that this host can run. On another architecture that is one which `missing` will refuse."""
    fitting = (isa for isa in reversed(ISAS.values()) if not missing(isa) and isa.maker in cpu_name())
    return next(fitting, ISAS["x86-64"])
