"""An asv suite made from the specs' benchmark workloads: time, peak memory and accuracy in one history."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opgauge.bench.asv_calls import MeasuredCalls, require_right
from opgauge.bench.judging import Check
from opgauge.cases.case import Case
from opgauge.cases.selection import choose_cases, choose_operations
from opgauge.errors import SetupError, unknown
from opgauge.run.catalog import Catalog
from opgauge.run.plan import Request, RunPlan
from opgauge.run.results import Result
from opgauge.run.scheduler import JudgeProcess
from opgauge.spec.model import Operation

_TIMEOUT = 600
_OFF_THE_SCALE = 1e30  # asv stores no infinity


def asv_suite(backends: Sequence[str], ops: Sequence[str] = (), specs: Sequence[str] = ()) -> dict[str, type]:
    """Classes for a benchmark module's globals. Paths are relative to the folder of asv.conf.json.

    Kernel files come from the commit being measured. Specs come from the working tree, like the suite itself.
    """
    folders = tuple(Path(os.environ.get("ASV_CONF_DIR", "."), folder) for folder in specs)
    operations = Catalog.load(folders).operations
    # A plugin's specs come from the commit. One that it lacks must not stop the others from being measured.
    absent = [name for name in ops if name not in operations] if "ASV_COMMIT" in os.environ else []
    present = [name for name in ops if name not in absent]
    chosen = choose_operations(operations, present) if present or not absent else []
    classes = [
        _benchmarks(op, case, tuple(backends), folders) for op in chosen for case in choose_cases([op], "benchmark")
    ]
    classes += [_failing(name, unknown("operation", name, operations)) for name in absent]
    return {made.__name__: made for made in classes}


def _failing(name: str, reason: str) -> type:
    def track_unknown(self: Any) -> None:
        raise SetupError(reason)

    return type(re.sub(r"\W+", "_", name), (), {"track_unknown": track_unknown})


def _in_commit(backend: str) -> str:
    if not Path(backend.partition(":")[0]).suffix:
        return backend
    is_checkout = os.environ.get("ASV_ENV_TYPE", "existing") != "existing"
    tree = Path(os.environ.get("ASV_CONF_DIR", "."))
    root = Path(os.environ["ASV_ENV_DIR"], "project") if is_checkout else tree
    return str(root / backend.removeprefix(f"{tree}{os.sep}"))


@functools.cache
def _check(op: Operation, case: Case, backend: str, specs: tuple[Path, ...]) -> tuple[RunPlan, JudgeProcess, Result]:
    """NotImplementedError is asv's way to skip."""
    located = _in_commit(backend)
    if located != backend and not Path(located.partition(":")[0]).exists():
        raise NotImplementedError(f"this commit has no {backend}")
    plan = RunPlan(
        Request(backends=[located], ops=[op.name], keyword=case.id, suite="benchmark", specs=specs, timeout=_TIMEOUT)
    )
    judge = JudgeProcess(plan.ops, plan.request.seed, _TIMEOUT)
    results = [result for task in plan.tasks[:1] for result in judge.perform(Check(task.case, task.backends))]
    if not results or results[0].status == "skip":
        raise NotImplementedError(f"{backend} doesn't support {case.id}")
    result = plan.settle(results[0])
    # Other sizes would put another workload's figures into this one's history.
    if result.status != "fail" and result.moved.keys() - {*op.attributes, "layout"}:
        raise NotImplementedError(f"the contract of {backend} doesn't take the sizes of {case.id}")
    return plan, judge, result


def _benchmarks(op: Operation, case: Case, backends: tuple[str, ...], specs: tuple[Path, ...]) -> type:
    # asv runs each benchmark in a process of its own, and its set-up many times.
    state: dict[str, Any] = {"clock": 0.0}
    loaded: dict[str, MeasuredCalls] = {}

    def check(backend: str) -> None:
        _, _, result = _check(op, case, backend, specs)
        state["result"] = result
        if not result.outputs and result.status == "fail":
            raise RuntimeError(result.reason)

    def load(backend: str) -> MeasuredCalls:
        if backend not in loaded:
            plan, judge, result = _check(op, case, backend, specs)
            require_right(result)
            loaded[backend] = MeasuredCalls(plan, judge, result)
        return loaded[backend]

    def judge_calls(backend: str) -> None:
        if backend in loaded:  # asv also tears down after a skip
            loaded[backend].judge()

    def time_call(self: Any, backend: str) -> None:
        state["clock"] += loaded[backend].time_round()

    def peakmem_call(self: Any, backend: str) -> None:
        loaded[backend].call_once()

    # asv reads a clock that each sample advances by one call's time, which leaves out the checks between calls.
    vars(time_call).update(timer=lambda: state["clock"], number=1, warmup_time=0)
    vars(time_call).update(setup=lambda backend: load(backend).begin(), teardown=judge_calls)
    vars(peakmem_call).update(setup=load, teardown=judge_calls)

    def track_weighted_l1(self: Any, backend: str) -> float:
        first = state["result"].outputs.get(op.outputs[0].name)
        return float(first.stats["weighted_average_l1"]) if first else _OFF_THE_SCALE

    def track_bound_used(self: Any, backend: str) -> float:
        return min(state["result"].share, _OFF_THE_SCALE) if state["result"].outputs else _OFF_THE_SCALE

    # asv keys history on source text, which a comment would change and a new size wouldn't. So the workload is
    # the version. It is in the name too: asv takes versions from one commit, and would apply them to all.
    draws = [
        draw and (tuple(draw.layout), getattr(draw.distribution, "name", draw.distribution), draw.parameters)
        for draw in case.draws.values()
    ]
    version = hashlib.sha256(repr((draws, case.attributes, case.gaps, case.sample)).encode()).hexdigest()
    name = re.sub(r"\W+", "_", case.id) + "_" + version[:6]
    members: dict[str, Any] = {"params": [list(backends)], "param_names": ["backend"], "timeout": _TIMEOUT}
    methods: list[tuple[Callable[..., Any], str, str]] = [
        (time_call, "time", "seconds"),
        (peakmem_call, "peak memory", "bytes"),
        (track_weighted_l1, "weighted L1", "error"),
        (track_bound_used, "share of the bound used", "share"),
    ]
    for method, title, unit in methods:
        rules = [str(output.tolerance) for output in op.outputs] if method is track_bound_used else []
        vars(method).update(pretty_name=f"{case.id}: {title}", unit=unit, version="; ".join([version, *rules]))
        vars(method).setdefault("setup", check)
        members[method.__name__] = method
    return type(name, (), members)
