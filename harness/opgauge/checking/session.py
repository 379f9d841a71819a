"""One reference, studied once, against any number of candidates."""

import contextlib
import re
import sys
import time
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from opgauge.cases.fitting import Fit
from opgauge.checking.budget import choose_cases
from opgauge.checking.call import ExampleCall
from opgauge.checking.definition import FUNCTIONS, Definition
from opgauge.checking.runner import CheckRunner, hides_a_large_error, is_telling
from opgauge.checking.sizes import infer_shapes
from opgauge.checking.spec_text import EXAMPLE, NOT_FINITE, ORDINARY, spec_text
from opgauge.checking.study import ReferenceStudy
from opgauge.contract import KEYS, Contract
from opgauge.dtypes import is_float
from opgauge.errors import SetupError, unknown
from opgauge.isolation.caller import Description
from opgauge.plugins import Source
from opgauge.run import DEFAULT_TIMEOUT
from opgauge.run.case_runner import CaseTask
from opgauge.run.findings import Investigation
from opgauge.run.plan import Request, Worklist
from opgauge.run.results import Outcome, Result
from opgauge.spec.model import Operation
from opgauge.spec.reader import read_spec

_MOST_FOR_CALIBRATION = 1 << 23  # elements in the case on which the reference's own precision is found
_ALLOCATOR_ALIGNMENT = 16  # Every allocator gives at least this, and kernels with vector loads rely on it.


@dataclass(frozen=True)
class Options:
    """What `opgauge.check` takes by keyword."""

    gradients: bool = False
    pin: bool | Collection[str] = ()
    hold: Collection[str] = ()
    parameters: bool = True
    finite: bool = False
    effort: float = 1
    max_failures: int = 12  # Further failures take time, and add little to the diagnosis.
    seed: int = 0
    shrink: float = 1  # seconds
    timeout: float = DEFAULT_TIMEOUT  # for a call in a worker
    contract: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        own = [each.name for each in fields(cls) if each.name != "contract"]
        for key in given.keys() - {*own, *KEYS}:
            raise SetupError(unknown("option of a check", key, [*own, *KEYS]))
        options = cls(
            **{k: v for k, v in given.items() if k in own}, contract={k: given[k] for k in KEYS if k in given}
        )
        if not isinstance(options.effort, int | float) or not 0 <= options.effort <= 1000:
            raise SetupError(f"effort must be a number from 0 to 1000, not {options.effort!r}")
        if not isinstance(options.max_failures, int | float) or not options.max_failures >= 1:
            raise SetupError(f"max_failures must be at least 1, not {options.max_failures!r}")
        Contract(**options.contract)  # so that a mistake in it is reported at once
        return replace(options, hold=[options.hold] if isinstance(options.hold, str) else options.hold)


def study_reference(forward: ExampleCall, options: Options) -> ReferenceStudy:
    shapes = infer_shapes(forward, options.pin if options.effort else True)
    call = forward.with_gradients() if options.gradients else forward
    shapes = shapes.with_gradients(forward) if options.gradients else shapes
    return ReferenceStudy(call, shapes, options.hold, varies=bool(options.effort), is_finite=options.finite)


@contextlib.contextmanager
def spec_in_memory(study: ReferenceStudy, name: str) -> Iterator[Operation]:
    """A spec finds its functions by a module's name, so for this time they are a module."""
    module = types.ModuleType(f"opgauge_check_{id(study)}")
    definition = Definition(study.call)
    vars(module).update({function: getattr(definition, function) for function in FUNCTIONS})
    sys.modules[module.__name__] = module
    try:
        yield read_spec(spec_text(study, name, module.__name__).encode(), f"{name}.yaml")
    finally:
        del sys.modules[module.__name__]


class Session:
    def __init__(self, op: Operation, study: ReferenceStudy, options: Options) -> None:
        self.op = op
        self.study = study
        self.options = options
        self.cases, gaps = choose_cases(op, study, options.effort)
        self.notices = [*study.notices, self._sizes_in_words(), *gaps]
        self.runner = CheckRunner(op, study, options.seed, options.timeout)

    def contract_keys(self) -> dict[str, Any]:
        keys = {"alignment": _ALLOCATOR_ALIGNMENT, **self.options.contract, "validates": False}
        where = keys.get("where", ())
        keys["where"] = [*map(self._in_spec_names, [where] if isinstance(where, str) else where)]
        if "precision" not in keys:
            keys["precision"] = self._level_of_reference()
        Contract(**keys).check(self.op)
        return keys

    def run(self, source: Source) -> Outcome:
        started = time.monotonic()
        backend = self.runner.isolated(source)
        with contextlib.closing(backend):
            device = self.study.call.library.device
            contracts = {self.op.name: backend.contracts(self.op)}
            description = Description(device=f"PyTorch on {device}" if device else "host", contracts=contracts)
            request = Request(seed=self.options.seed, timeout=self.options.timeout)
            plan = Worklist(request, [self.op], {source: description}, [CaseTask(c, [source]) for c in self.cases])
            results = list(self._results(source))
            investigation = Investigation(plan, results)
            investigation.run_in(self.runner, self.options.shrink)
        stopped = [f"{source.label} was stopped for its failures after {len(results)} of {len(self.cases)} cases"]
        return Outcome(
            environment=plan.environment() | {"interrupted": False},
            results=results,
            findings=investigation.findings,
            notices=[
                *self.notices,
                *investigation.notices,
                *stopped * (len(results) < len(self.cases)),
                *self._advice(results),
            ],
            unjudged=list(_unjudged(results)),
            seconds=time.monotonic() - started,
        )

    def _results(self, source: Source) -> Iterator[Result]:
        failures = 0
        for case in self.cases:
            yield (result := self.runner.run(case, source))
            failures += (result.status == "fail") * (5 if result.kind in ("crash", "hang", "memory") else 1)
            if failures >= self.options.max_failures:
                return

    def _advice(self, results: Sequence[Result]) -> Iterator[str]:
        """The option that a right candidate needs, if it was made for fewer calls than the reference takes."""
        groups = {case.id: case.group for case in self.cases}
        failures = [result for result in results if result.status == "fail"]
        if failures and all(groups[failure.case].endswith(NOT_FINITE) for failure in failures):
            yield "it fails only on a NaN or an infinity; if its inputs never have those, give the option finite=True"
        elif failures and all(failure.kind == "error" for failure in failures) and self.study.shapes.free:
            yield 'if it takes only some sizes, say which with an option such as where="SIZE % 16 == 0" or pin=["SIZE"]'

    def _in_spec_names(self, condition: str) -> str:
        """A condition may name any axis, while the spec has one name for all that go together."""
        slots = zip(self.study.call.slots, self.study.shapes.inputs, strict=True)
        entries = {f"{slot.name}_{axis}": entry for slot, shape in slots for axis, entry in enumerate(shape)}
        return re.sub(r"\w+", lambda word: f"({entries[word[0]]})" if word[0] in entries else word[0], condition)

    def _level_of_reference(self) -> str:
        """No more is asked of a candidate than the reference itself gives on ordinary data."""
        call = self.study.call
        has_16_bits = any(is_float(x.dtype) and x.itemsize == 2 for x in call.examples)
        levels = ["half"] * has_16_bits + ["tf32"] * (call.library.device not in (None, "cpu"))
        case = next((case for case in self.cases if case.group in (ORDINARY, EXAMPLE)), None)
        if not levels or not case or case.elements > _MOST_FOR_CALIBRATION:
            return "standard"
        for level in ("standard", *levels):
            with contextlib.suppress(SetupError):  # The reference can't answer this case.
                if not self.runner.verdict_on_reference(Fit(case, Contract(precision=level), {})).faults:
                    self.notices += [f"the reference itself needs the precision {level}"] * (level != "standard")
                    return level
        return "standard"

    def _sizes_in_words(self) -> str:
        fixed = {size.name: str(size.example) for size in self.study.shapes.sizes if not size.is_free}
        slots = zip(self.study.call.slots, self.study.shapes.inputs, strict=True)
        shapes = [(slot.name, [fixed.get(e, e) for e in shape]) for slot, shape in slots if slot.role == "argument"]
        return "sizes: " + ", ".join(f"{name}[{', '.join(shape)}]" for name, shape in shapes)


def _unjudged(results: Sequence[Result]) -> Iterator[str]:
    if any(result.status == "fail" for result in results):
        return
    doubt = next(filter(hides_a_large_error, results), None)
    if doubt or not any(map(is_telling, results)):
        last = doubt or results[-1]
        yield f"no verdict on {last.backend}: in {last.case}, {': '.join(filter(None, [last.reason, last.printed]))}"
