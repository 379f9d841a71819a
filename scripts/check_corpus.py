"""Judges the corpus of fused functions with `opgauge.check`, and with `allclose` on the example for comparison.

python scripts/check_corpus.py [NAME ...] takes only the candidates whose names contain one of those.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import opgauge

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fused_corpus import PROBLEMS

OPTIONS = {"raises": False, "max_failures": 1, "shrink": 0}  # These shorten a diagnosis, and change no verdict.


def is_close(problem, how, **tolerances):
    try:
        got, expected = problem.candidate(how)(*problem.example()), problem.reference(*problem.example())
        torch.testing.assert_close(got, expected, **tolerances)
    except AssertionError:
        return False
    return True


def main(names):
    torch.set_num_threads(1)
    rows = []
    for name, problem in PROBLEMS.items():
        for how in (*problem.right, *problem.faulty):
            is_right = how in problem.right
            label = f"{name}/{how}/{'right' if is_right else 'faulty'}"
            if names and not any(part in label for part in names):
                continue
            started = time.process_time()
            candidate = problem.candidate(how)
            report = opgauge.check(candidate, problem.reference, problem.example(), **OPTIONS, **problem.options)
            seconds = time.process_time() - started
            failures = sum(result.status == "fail" for result in report.results)
            print(f"{label:50} {failures:3} of {len(report.results):3} failed {seconds:5.1f} s", flush=True)
            if report.passed != is_right:
                print(f"MISJUDGED: {report}", flush=True)
            passes = [report.passed, is_close(problem, how, rtol=1e-2, atol=1e-2), is_close(problem, how)]
            rows.append((is_right, passes, seconds))
    for i, judge in enumerate(["opgauge.check", "allclose at 1e-2", "assert_close"]):
        faulty, right = ([not passes[i] for label, passes, _ in rows if label == kind] for kind in (False, True))
        print(f"{judge}: fails {sum(faulty)} of {len(faulty)} faulty, and {sum(right)} of {len(right)} right")
    times = [seconds for is_right, _, seconds in rows if is_right] or [0]
    print(f"CPU time for a right candidate: median {statistics.median(times):.1f} s, at most {max(times):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the replay files
        main(sys.argv[1:])
