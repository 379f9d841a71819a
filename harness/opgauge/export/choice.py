"""Which cases fit in a budget, and all that is exported of each."""

import collections
import ctypes
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opgauge.adapters.c.calls import BoundCall, bind
from opgauge.adapters.c.mapping import MappingFile
from opgauge.cases.case import Case
from opgauge.cases.data import CaseData, make_data
from opgauge.cases.fitting import Fit, fit
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.errors import SetupError
from opgauge.export.memory import MemoryPlan
from opgauge.judge.intervals import Intervals, has_order, intervals_of
from opgauge.rounding.levels import Precision
from opgauge.run.case_judge import OWN, CaseJudge
from opgauge.spec.model import Layout, Operation

WORD_BITS = 32  # The target's word size is unknown, so each `size_t` must fit in the smaller one.
# Upper limits on the structures of opgauge_check.h, with their names and padding, on a 64-bit processor.
_BYTES_OF_A_CASE = 256
_BYTES_OF_AN_ARRAY = 208
_BYTES_OF_A_VALUE = 24
_LARGEST_SHARE = 1 / 4  # of the budget, for one case among others


@dataclass(frozen=True)
class ExportedCase:
    op: Operation
    fitted: Fit
    data: CaseData
    outputs: Mapping[str, Array]  # blank
    intervals: Mapping[str, Intervals]  # of the outputs that can be judged element by element
    call: BoundCall | None  # if there is a mapping

    @property
    def inputs(self) -> dict[str, Array]:
        return {t.name: array for t, array in zip(self.op.inputs, self.data.inputs, strict=True) if array is not None}

    @property
    def memory(self) -> MemoryPlan:
        arrays = self.call.arrays if self.call else {**self.inputs, **self.outputs}
        return MemoryPlan(arrays, [*self.inputs, *self.outputs], self.fitted.contract, self.data.skew)

    @property
    def constant_bytes(self) -> int:
        arrays = [*self.inputs.values(), *(a for each in self.intervals.values() for a in vars(each).values())]
        values = self.call.values if self.call else ()
        lists = sum(8 * len(value) for value in values if isinstance(value, ctypes.Array))
        tables = _BYTES_OF_AN_ARRAY * len(self.memory.offsets) + _BYTES_OF_A_VALUE * len(values)
        return _BYTES_OF_A_CASE + len(self.fitted.case.id) + tables + lists + sum(array.nbytes for array in arrays)


class Chooser:
    """Groups of cases take turns, since each is there for another kind of fault."""

    def __init__(
        self, contracts: Mapping[Operation, Sequence[Contract]], mapping: MappingFile | None, seed: int
    ) -> None:
        self._contracts = contracts
        self._ops = {op.name: op for op in contracts}
        self._mapping = mapping
        self._seed = seed
        self.groups: dict[str, list[Fit]] = collections.defaultdict(list)  # all that could be exported

    def choose(self, cases: Sequence[Case], budget: int, ram: float) -> list[ExportedCase]:
        """In the order of `cases`."""
        for case in cases:
            op = self._ops[case.op]
            if not case.refused and not case.views and isinstance(fitted := fit(op, case, self._contracts[op]), Fit):
                self.groups[f"{case.op}/{case.group}"].append(fitted)
        chosen: list[ExportedCase] = []
        left = budget
        for most in (budget * _LARGEST_SHARE, budget):
            for fitted in self._in_turns():
                if any(each.fitted is fitted for each in chosen) or self._least_bytes(fitted) > min(most, left):
                    continue
                if (made := self._made(fitted)) and made.constant_bytes <= left and made.memory.size <= ram:
                    chosen.append(made)
                    left -= made.constant_bytes
        positions = {case.id: position for position, case in enumerate(cases)}
        return sorted(chosen, key=lambda each: positions[each.fitted.case.id])

    def groups_without(self, chosen: Sequence[ExportedCase]) -> list[str]:
        taken = {case.fitted.case.id for case in chosen}
        return [name for name, fits in self.groups.items() if taken.isdisjoint(each.case.id for each in fits)]

    def _in_turns(self) -> Iterator[Fit]:
        """Each group starts with its smallest case that computes something. The rest follow in a random order."""
        queues = []
        for fits in self.groups.values():
            first, *rest = sorted(fits, key=lambda each: (not each.case.is_substantial, self._least_bytes(each)))
            random.Random(self._seed).shuffle(rest)
            queues.append([first, *rest])
        for turn in itertools.zip_longest(*queues):
            yield from sorted(filter(None, turn), key=self._least_bytes)

    def _least_bytes(self, fitted: Fit) -> int:
        """From its sizes alone, so that no reference is computed for a case that can't fit."""
        inputs = [draw.layout for draw in fitted.case.draws.values() if draw]
        outputs = [*output_layouts(self._ops[fitted.case.op], fitted).values()]
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in (*inputs, *outputs, *outputs))
        return _BYTES_OF_A_CASE + _BYTES_OF_AN_ARRAY * len(inputs) + sum(sizes)

    def _made(self, fitted: Fit) -> ExportedCase | None:
        op = self._ops[fitted.case.op]
        try:
            data = single_call(op, fitted.case, self._seed)
            judge = CaseJudge(op, data)
            if judge.refusals:
                return None
            with np.errstate(all="ignore"):
                bounds = judge.output_judge(OWN).widest_bounds(fitted.contract.level)
        except SetupError:
            if fitted.case.is_automatic:  # A spec's code may refuse a case that its author didn't write.
                return None
            raise
        outputs = {name: np.empty(*layout) for name, layout in output_layouts(op, fitted).items()}
        intervals = {
            name: intervals_of(bounds[name]) for name in outputs if name in bounds and has_order(outputs[name].dtype)
        }
        made = ExportedCase(op, fitted, data, outputs, intervals, None)
        return replace(made, call=self._bound(made, self._mapping)) if self._mapping else made

    def _bound(self, case: ExportedCase, mapping: MappingFile) -> BoundCall:
        in_place = case.fitted.contract.in_place
        out = [case.inputs[in_place[name]] if name in in_place else blank for name, blank in case.outputs.items()]
        arguments = case.data.inputs, out, case.data.attributes
        try:
            return bind(case.op, mapping.entries(case.op), arguments, _blank_scratch, WORD_BITS)
        except (ValueError, NotImplementedError) as error:
            raise SetupError(f"{case.fitted.case.id} can't be exported: {error}; `where` can leave it out") from None


def contracts_for(
    ops: Sequence[Operation], mapping: MappingFile | None, precision: str | None
) -> dict[Operation, list[Contract]]:
    """Exported arrays are contiguous, and exported calls are valid."""
    try:
        levels = sorted(Precision.of(precision).levels) if precision else []
    except ValueError as error:
        raise SetupError(f"--precision: {error}") from None
    contracts = {}
    for op in ops:
        if mapping and not mapping.entries(op):
            raise SetupError(f"{mapping.name} has no kernel for {op.name}")
        declared = [entry.contract for entry in mapping.entries(op)] if mapping else [Contract()]
        contracts[op] = [replace(c.at(levels), layouts="contiguous", row_strides=(), validates=False) for c in declared]
    return contracts


def single_call(op: Operation, case: Case, seed: int) -> CaseData:
    """A case's data without the further calls on other data, for which a small machine has no room."""
    return replace(make_data(op, case, seed), other_inputs=None, other_attributes=None)


def output_layouts(op: Operation, fitted: Fit) -> dict[str, Layout]:
    layouts = dict(zip((output.name for output in op.outputs), op.output_layouts(fitted.case.scope(op)), strict=True))
    return {name: layouts[name] for name in fitted.contract.output_names(op)}


def _blank_scratch(name: str, size: int) -> Array:
    return np.empty(size, np.uint8)
