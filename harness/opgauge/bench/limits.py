"""The least time in which this machine's CPUs could do some work.

Arithmetic, reads and writes can all overlap, so the limit is the longest of the three. Each is taken at the best
rate that a loop of nothing else has reached in this run.
"""

import collections
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgauge.bench import probes
from opgauge.bench.work import Work
from opgauge.machine import cpu_flags

_CPUS = Path("/sys/devices/system/cpu")
_READS = ("load", "load_streams")
_WRITES = ("store", "store_past_caches", "fill")
# Narrow operands can always be widened, so they have the instructions of the wider ones too.
_ARITHMETIC = {
    64: ("float64",),
    32: ("float32",),
    16: ("float32", "bfloat16_dot", "float16"),
    8: ("float32", "bfloat16_dot", "float16", "int8_pairs", "int8_dot"),
}

Measure = Callable[[Sequence[str], int], float]  # the best rate of some probes, on so many bytes


@dataclass(frozen=True)
class Limit:
    seconds: float
    cause: str  # such as "L2 reads"


class Limits:
    def __init__(self, measure: Measure, caches: Sequence[int], flags: Collection[str] = ()) -> None:
        """`caches` has the bytes of each level, over all the CPUs in use."""
        self._measure = measure
        self._caches = caches
        self._has_matrix_unit = "amx_tile" in flags
        self._best: dict[tuple[Sequence[str], int], float] = {}
        self._fresh: set[tuple[Sequence[str], int]] = set()

    @classmethod
    def of_this_machine(cls) -> "Limits":
        flags = cpu_flags()
        library = probes.build(flags)
        if not (caches := _cache_sizes()):
            raise probes.NoProbes("the system doesn't give the sizes of its caches")
        return cls(lambda names, size: probes.best_rate(library, names, size), caches, flags)

    def refresh(self) -> None:
        """Measure each rate again when it is next needed. Clock speeds change, and the best rate so far counts."""
        self._fresh.clear()

    def of(self, work: Work) -> Limit | None:
        """None if the work may run on a matrix unit, for which there is no probe."""
        limits = [
            *self._traffic(work.least_read, _READS, "reads"),
            *self._traffic(work.least_written, _WRITES, "writes"),
        ]
        if work.least_flops:
            if self._has_matrix_unit and work.operand_bits < 32:
                return None
            rate = self._rate(_ARITHMETIC[work.operand_bits], 0)
            limits.append(Limit(work.least_flops / rate, f"{work.operand_bits}-bit products"))
        return max(limits, key=lambda limit: limit.seconds, default=None)

    def _traffic(self, size: float, names: Sequence[str], verb: str) -> Iterator[Limit]:
        """Whatever doesn't fit in the nearer levels has to come from this one, or from a slower one."""
        levels = {f"L{i + 1}": capacity for i, capacity in enumerate(self._caches)}
        nearer = 0.0
        for level, capacity in (levels | {"memory": math.inf}).items():
            if size <= nearer:
                return
            # Too large for the nearer levels and well within this one. Any hit in those only raises the rate.
            probed = min(2 * nearer or math.inf, nearer + capacity / 2)
            yield Limit((size - nearer) / self._rate(names, int(probed)), f"{level} {verb}")
            nearer += capacity

    def _rate(self, names: Sequence[str], size: int) -> float:
        key = (names, size)
        if key not in self._fresh:
            self._fresh.add(key)
            self._best[key] = max(self._best.get(key, 0), self._measure(names, size))
        return self._best[key]


def _cache_sizes() -> list[int]:
    """A cache that several CPUs share counts once."""
    levels: dict[int, dict[str, int]] = collections.defaultdict(dict)
    try:
        for cpu in os.sched_getaffinity(0):
            for cache in _CPUS.glob(f"cpu{cpu}/cache/index*"):
                kind, level, users, size = (
                    (cache / name).read_text().strip() for name in ("type", "level", "shared_cpu_list", "size")
                )
                if kind != "Instruction":
                    levels[int(level)][users] = int(size.removesuffix("K")) << 10
    except (OSError, ValueError):
        return []
    return [sum(levels[level].values()) for level in sorted(levels)]
