"""Gives each finding a small example and a file that replays it."""

import hashlib
import shlex
import time
from pathlib import Path

from opgauge.errors import SetupError
from opgauge.judge.verdict import Fault
from opgauge.plugins import Source
from opgauge.report.summary import Finding, Summary
from opgauge.run import replay
from opgauge.run.case_runner import CaseRunner
from opgauge.run.shrink import shrink, sizes_of

FOLDER = Path(".opgauge/failures")
SECONDS_IN_ALL = 10
_TOO_COSTLY_TO_RERUN = ("hang", "memory")


def add_replays(summary: Summary, seconds_each: float) -> None:
    plan = summary.plan
    backends = {backend.label: backend for backend in plan.backends}
    findings = [(backends[section.backend], finding) for section in summary.sections for finding in section.findings]
    deadline = time.monotonic() + SECONDS_IN_ALL * seconds_each
    with CaseRunner(plan.ops, plan.request.seed, plan.request.timeout) as runner:
        for done, (backend, finding) in enumerate(findings):
            try:
                _add_replay(
                    runner, backend, finding, min(seconds_each, (deadline - time.monotonic()) / (len(findings) - done))
                )
            except (OSError, SetupError) as error:  # the verdicts stand without it
                summary.notices.append(f"no replay file for {finding.smallest.id}: {error}")


def _add_replay(runner: CaseRunner, backend: Source, finding: Finding, seconds: float) -> None:
    case, examiner = finding.smallest, runner.examiner(finding.smallest)
    fault = original = Fault(finding.kind, next(r.reason for r in finding.failures if r.case == case.id))
    if finding.kind not in _TOO_COSTLY_TO_RERUN and not case.refused:
        examiner, fault = shrink(examiner, runner.sandbox(backend), fault, seconds)
    if fault is not original or case.id != finding.worst.case:
        sizes = ", ".join(f"{name}={size}" for name, size in sizes_of(examiner.op, examiner.trial).items())
        finding.shrunk = f"{sizes.replace('batch[0]', 'batch') if 'batch[1]' not in sizes else sizes}, from {case.id}"
    digest = hashlib.sha256(repr((backend.argument, finding.kind, case.id, runner.seed)).encode()).hexdigest()
    path = FOLDER / f"{case.op}-{digest[:8]}.npz"
    FOLDER.mkdir(parents=True, exist_ok=True)
    replay.save(replay.Replay(examiner, backend.argument, case.id, fault.reason), path)
    finding.replay = f"opgauge replay {shlex.quote(str(path))}"
