"""Compares asv's results for two commits. asv's own commands exit 0 on a skip, and on most regressions."""

import itertools
import json
import math
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgauge.errors import SetupError

_CONFIRMATIONS = 2  # a slowdown counts only if it shows again in this many fresh pairs of runs
_LEAST_SHARE = 0.01  # a smaller rise in the share of the bound is no loss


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
        try:
            machine.MachineCollection.load(machine.Machine.get_unique_machine_name())
        except util.UserError:
            _asv("machine", "--yes")
        self.folder /= machine.Machine.load().machine
        self.slower, self.less_accurate, self.bench = slower, less_accurate, bench

    def check(self, commits: Sequence[str]) -> tuple[list[Regression], int]:
        """Each commit against the one before it. Also gives how many measurements the last one has."""
        results = {commit: self._measure(commit, self.bench) for commit in commits}
        if not any(measured.exists for found in results.values() for measured in found.values()):
            raise SetupError("nothing was measured; `asv run --show-stderr` says why")
        found = [r for pair in itertools.pairwise(commits) for r in self._compare(*pair, results)]
        if not found and len(commits) > 2:  # small steps add up
            found = list(self._compare(commits[0], commits[-1], results))
        return found, sum(measured.exists for measured in results[commits[-1]].values())

    def _compare(self, base: str, head: str, results: Mapping[str, _Results]) -> Iterator[Regression]:
        before, after = results[base], results[head]
        for key, old in before.items():
            new = after.get(key, _Measured(math.nan, 0, 0))
            if old.exists and not new.exists:
                yield Regression(head, *key, "now fails" if new.value is None else "is no longer covered")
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
        _asv("run", f"{commit}^!", *(word for pattern in bench for word in ("--bench", pattern)))
        results = {}
        for path in self.folder.glob(f"{commit[:8]}-*.json"):
            stored = json.loads(path.read_text())
            for name, row in stored["results"].items():
                if self.bench and not any(re.search(pattern, name) for pattern in self.bench):
                    continue
                columns = dict(zip(stored["result_columns"], row, strict=False))
                for i, parameters in enumerate(itertools.product(*columns["params"])):
                    value, low, high = (
                        (columns.get(c) or [None] * (i + 1))[i] for c in ("result", "stats_q_25", "stats_q_75")
                    )
                    results[name, ", ".join(parameters).strip("'")] = _Measured(
                        value, low or value or 0, high or value or 0
                    )
        if not results and not bench:
            raise SetupError(f"asv stored no results for {commit[:8]}")
        return results


def _asv(*arguments: str) -> None:
    """asv exits 2 when a benchmark fails, which the results show too."""
    done = subprocess.run(
        [sys.executable, "-m", "asv", *arguments], stdout=sys.stderr, stdin=subprocess.DEVNULL, check=False
    )
    if done.returncode not in (0, 2):
        raise SetupError(f"asv {arguments[0]} exited with status {done.returncode}")
