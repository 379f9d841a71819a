"""State of the whole process that a kernel can change, or that can change what a kernel does."""

import ctypes
import struct
import sys

from opgauge.faults import changed_mode, mode_words

_libm = ctypes.CDLL("libm.so.6" if sys.platform == "linux" else None)
_ENVIRONMENT_BYTES = 128  # more than any platform's fenv_t
_PROBES = (1.0, 2.0**-53 + 2.0**-80, 2.0**-60, 2.0**-1022, 2.0**-1060)


def floating_point_mode() -> str:
    """The mode in words, or nothing for the usual one. It is found by arithmetic, which works on any processor."""
    one, over_half, far_under_half, smallest_normal, subnormal = _PROBES
    flushes_results = not any(struct.pack("d", smallest_normal / 2))
    flushes_inputs = subnormal * 2.0**100 == 0
    rounds_otherwise = one + over_half == one or one + far_under_half != one
    traps = sys.platform == "linux" and _libm.fegetexcept() > 0
    return mode_words([flushes_results, flushes_inputs, rounds_otherwise, traps])


class FloatingPointState:
    """The mode of this thread as it is now, to compare with later and to go back to."""

    def __init__(self) -> None:
        self.mode = floating_point_mode()
        self._saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        _libm.fegetenv(self._saved)

    def undo_change(self) -> str | None:
        """Words for a change since then, if there was one."""
        if (mode := floating_point_mode()) == self.mode:
            return None
        _libm.fesetenv(self._saved)
        return changed_mode(mode)


def forbid_fallbacks() -> None:
    """Past a few shapes, or after an error, torch.compile would run the plain function in the kernel's place."""
    if (config := sys.modules.get("torch._dynamo.config")) and not config.fail_on_recompile_limit_hit:
        for name in ("recompile_limit", "accumulated_recompile_limit"):
            setattr(config, name, sys.maxsize)
        for name, value in {"suppress_errors": False, "fail_on_recompile_limit_hit": True}.items():
            setattr(config, name, value)
