"""Compares asv's results for two commits. asv's own commands exit 0 on a skip, and on most regressions."""

import contextlib
import itertools
import json
import math
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgauge.errors import SetupError

_CONFIRMATIONS = 2  # a slowdown counts only if it shows again in this many fresh pairs of runs
_LEAST_SHARE = 0.01  # a smaller rise in the share of the bound is no loss
_STOP_SECONDS = 3
_TRACKED = (".track_bound_used", ".track_weighted_l1")
_VERDICTS = (".peakmem_call", ".time_call")  # Unlike the tracked ones, these fail whenever the kernel does.


@dataclass(frozen=True)
class _Measured:
    value: float | None  # None if it failed, NaN if it was skipped
    low: float
    high: float  # the quartiles of a time

    @property
    def exists(self) -> bool:
        return self.value is not None and not math.isnan(self.value)


_Results = Mapping[tuple[str, str], _Measured]  # by benchmark and backend


@dataclass(frozen=True)
class Regression:
    commit: str
    benchmark: str
    backend: str
    what: str


def git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(f"git {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout.strip()


class RegressionCheck:
    def __init__(self, slower: float, less_accurate: float, bench: Sequence[str]) -> None:
        try:
            from asv import config, machine, util
        except ImportError:
            raise SetupError("asv is not installed; install opgauge with its extra [bench]") from None
        if not Path("asv.conf.json").exists():
            raise SetupError("there is no asv.conf.json here; `opgauge history init` writes one")
        try:
            self.folder = Path(config.Config.load().results_dir)
        except util.UserError as error:
            raise SetupError(str(error)) from None
        except (ValueError, TypeError, AttributeError, OSError) as error:
            raise SetupError(f"asv.conf.json is damaged: {error}") from None
        try:
            machine.MachineCollection.load(machine.Machine.get_unique_machine_name())
        except util.UserError:
            _asv("machine", "--yes")
        except ValueError as error:
            raise SetupError(f"{machine.MachineCollection.get_machine_file_path()} is damaged: {error}") from None
        self.folder /= machine.Machine.load().machine
        self.slower = slower
        self.less_accurate = less_accurate
        self.bench = bench
        for pattern in bench:
            try:
                re.compile(pattern)
            except re.error as error:
                raise SetupError(f"--bench {pattern!r} is no regular expression: {error}") from None

    def check(self, commits: Sequence[str]) -> tuple[list[Regression], int]:
        """Each commit against the one before it. Also gives how many measurements the last one has."""
        results = {commit: self._measure(commit, self.bench) for commit in commits}
        for pattern in self.bench:
            if not any(re.search(pattern, name) for found in results.values() for name, _ in found):
                raise SetupError(f"nothing was measured for --bench {pattern!r}: no benchmark's name matches it")
        failed = {commit: self._failed(commit, found) for commit, found in results.items()}

        def compare(base: str, head: str) -> Iterator[Regression]:
            yield from (Regression(head, *key, "now fails") for key in sorted(failed[head] - failed[base]))
            yield from self._compare(base, head, results)

        found = [regression for pair in itertools.pairwise(commits) for regression in compare(*pair)]
        if not found and len(commits) > 2:  # small steps add up
            found = list(compare(commits[0], commits[-1]))
        count = sum(measured.exists for measured in results[commits[-1]].values())
        if not found and not count:
            raise SetupError("nothing was measured; `asv run --show-stderr` says why")
        return found, count

    def _failed(self, commit: str, results: _Results) -> set[tuple[str, str]]:
        """The benchmarks that fail. One of accuracy passes a wrong kernel, so if it is alone, another is run too."""

        def workloads(suffixes: tuple[str, ...]) -> set[str]:
            return {name.rpartition(".")[0] for name, _ in results if name.endswith(suffixes)}

        unjudged = [f"^{re.escape(name + _VERDICTS[0])}\\b" for name in workloads(_TRACKED) - workloads(_VERDICTS)]
        verdicts = self._measure(commit, unjudged) if unjudged else {}
        return {key for key, measured in {**results, **verdicts}.items() if measured.value is None}

    def _compare(self, base: str, head: str, results: Mapping[str, _Results]) -> Iterator[Regression]:
        before, after = results[base], results[head]
        for key, old in before.items():
            new = after.get(key, _Measured(math.nan, 0, 0))
            if old.exists and new.value is not None and not new.exists:
                yield Regression(head, *key, "is no longer covered")
            elif ".track_" in key[0] and old.exists and old.value is not None and new.value is not None:
                least = _LEAST_SHARE if key[0].endswith("bound_used") else 0
                if new.value > max(old.value * self.less_accurate, old.value + least):
                    yield Regression(head, *key, f"is less accurate: {old.value:.3g} to {new.value:.3g}")
        suspects = self._slower(before, after)
        for _ in range(_CONFIRMATIONS):
            if suspects:
                names = [f"^{re.escape(name)}\\b" for name in {name for name, _ in suspects}]
                after, before = self._measure(head, names), self._measure(base, names)
                suspects = {
                    key: min(ratio, again)
                    for key, ratio in suspects.items()
                    if (again := self._slower(before, after).get(key))
                }
        for key, ratio in suspects.items():
            yield Regression(head, *key, f"is {ratio:.2f}x slower")

    def _slower(self, before: _Results, after: _Results) -> dict[tuple[str, str], float]:
        pairs = {key: (old, after[key]) for key, old in before.items() if ".time_" in key[0] and key in after}
        ratios = {
            key: new.value / old.value
            for key, (old, new) in pairs.items()
            if old.value and new.value and new.low > old.high
        }
        return {key: ratio for key, ratio in ratios.items() if ratio > self.slower}

    def _measure(self, commit: str, bench: Sequence[str]) -> _Results:
        started = math.floor(1000 * time.time())
        _asv("run", f"{commit}^!", *(word for pattern in bench for word in ("--bench", pattern)))
        results = {}
        for path in self.folder.glob(f"{commit[:8]}-*.json"):
            try:
                results.update(_read_results(path, started))
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise SetupError(f"{path} is damaged; delete it to measure that commit again: {error}") from None
        if not results and not bench:
            raise SetupError(f"asv stored no results for {commit[:8]}")
        return {
            key: measured
            for key, measured in results.items()
            if not bench or any(re.search(pattern, key[0]) for pattern in bench)
        }


def _read_results(path: Path, since: int) -> dict[tuple[str, str], _Measured]:
    """Only those from `since`, in milliseconds. The file keeps earlier runs' too, which may be of other kernels."""
    stored = json.loads(path.read_bytes())
    results = {}
    for name, row in stored["results"].items():
        columns = dict(zip(stored["result_columns"], row, strict=False))
        if (columns.get("started_at") or 0) < since:
            continue
        for i, parameters in enumerate(itertools.product(*columns["params"])):
            value, low, high = ((columns.get(c) or [None] * (i + 1))[i] for c in ("result", "stats_q_25", "stats_q_75"))
            results[name, ", ".join(parameters).strip("'")] = _Measured(value, low or value or 0, high or value or 0)
    return results


def _asv(*arguments: str) -> None:
    """asv exits 2 when a benchmark fails, which the results show too."""
    with subprocess.Popen(
        [sys.executable, "-m", "asv", *arguments], stdout=sys.stderr, stdin=subprocess.DEVNULL
    ) as asv:
        try:
            asv.wait()
        except KeyboardInterrupt:
            asv.send_signal(signal.SIGINT)  # Only asv can stop its benchmarks, which are in groups of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                asv.wait(_STOP_SECONDS)
            asv.kill()
            raise
    if asv.returncode not in (0, 2):
        raise SetupError(f"asv {arguments[0]} exited with status {asv.returncode}")
