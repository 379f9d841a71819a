"""Where the arrays of one exported case lie in the checker's one block of memory."""

from collections.abc import Collection, Mapping

from opgauge.adapters.c.backend import SCRATCH_ALIGNMENT
from opgauge.contract import Contract
from opgauge.dtypes import Array

_GUARD = 64  # as OPGAUGE_GUARD in opgauge_check.h


class MemoryPlan:
    def __init__(
        self, arrays: Mapping[str, Array | None], skewed: Collection[str], contract: Contract, skew: int
    ) -> None:
        """The `skewed` arrays start `skew` elements past a boundary, if the contract allows that."""
        self.alignment = max(contract.alignment, SCRATCH_ALIGNMENT)
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, array in arrays.items():
            if array is not None and name not in contract.in_place:
                shift = skew * array.itemsize // contract.alignment * contract.alignment if name in skewed else 0
                self.offsets[name] = -(-(self.size + _GUARD) // self.alignment) * self.alignment + shift
                self.size = self.offsets[name] + array.nbytes + max(_GUARD, contract.reads_past)
        self.offsets |= {output: self.offsets[source] for output, source in contract.in_place.items()}
