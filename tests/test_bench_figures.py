"""Which ratios are believed, what a limit is, and the scripts that choose workloads. Nothing here needs a speed."""

import contextlib
import json
import os
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest

from opgauge import Contract
from opgauge.bench import probes
from opgauge.bench.comparison import set_share
from opgauge.bench.contention import Contention
from opgauge.bench.limits import Limit, Limits
from opgauge.bench.ratios import Timing, geometric_means, set_ratios
from opgauge.bench.work import Work, work_of
from opgauge.cases.selection import choose_cases, keyword_filter
from opgauge.machine import cpu_flags
from opgauge.report.bench import show_timings
from opgauge.run.catalog import Catalog
from opgauge.run.plan import Request, RunPlan
from support import ROOT, require


def timing(backend, rounds, lost=0.0, case="a"):
    return Timing(backend, case, "pass", "", False, {}, rounds=rounds, lost=[lost] * len(rounds), bytes_per_second=1)


def compared(*timings):
    set_ratios(timings)
    return timings


def test_steady_times_get_ratios_despite_one_bad_round():
    ours, theirs = compared(timing("ours", [1, 1, 1, 1, 300]), timing("theirs", [2, 2, 2, 2, 2]))
    assert (ours.ratio, theirs.ratio, ours.no_ratio) == (2, 0.5, None)


@pytest.mark.parametrize(
    ("rounds", "lost", "words"), [([1, 1, 1, 580, 580], 0, "±28950%"), ([2, 2, 2], 0.5, "waited for a CPU 50%")]
)
def test_an_unsteady_time_gives_no_ratio_on_either_side(rounds, lost, words):
    for each in compared(timing("ours", [1, 1, 1]), timing("theirs", rounds, lost)):
        assert each.ratio is None
        assert each.no_ratio.startswith("theirs")
        assert words in each.no_ratio


@pytest.mark.parametrize(("seconds", "ratio"), [(3, None), (50, 2)])
def test_a_disturbed_backend_matters_only_if_it_might_be_the_fastest(seconds, ratio):
    ours, *_ = compared(timing("ours", [1]), timing("steady", [2]), timing("disturbed", [seconds], 0.5))
    assert ours.ratio == ratio


def test_the_mean_names_what_it_leaves_out(capsys):
    timings = [
        *compared(timing("ours", [1]), timing("theirs", [2])),
        *compared(timing("ours", [1], case="b"), timing("theirs", [8], case="b")),
        *compared(timing("ours", [1], case="c"), timing("theirs", [99], 0.9, case="c")),
        *compared(timing("ours", [1], case="d")),
        Timing("ours", "e", "fail", "wrong", False, {}),
    ]
    means = geometric_means(timings)
    left_out = {"unsteady": ["c"], "no rival": ["d"], "failed": ["e"]}
    assert means["ours"] == {"ratio": pytest.approx(4), "cases": ["a", "b"], "left_out": left_out}
    show_timings({"backends": {}, "threads": 1, "cpu": ""}, [], [each.as_data() for each in timings], means)
    text = capsys.readouterr().out
    assert "ours: 4.00x, the geometric mean of 2 out of 5\n  left out, 1 unsteady: c" in text
    assert "UNSTEADY  c  theirs waited for a CPU 90%" in text


@contextlib.contextmanager
def sharing_a_cpu():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    rival = subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
    with rival:
        try:
            rival.stdout.readline()
            yield
        finally:
            rival.kill()
            os.sched_setaffinity(0, cpus)


def test_another_program_on_the_same_cpu_is_noticed():
    require(os.access("/proc/self/schedstat", os.R_OK), "the scheduler's accounts")
    with sharing_a_cpu():
        contention = Contention()
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
        assert contention.lost_seconds(calls=1) > 0.02


RATES = {50: 1000, 200: 100, 2200: 10}  # bytes a second, by the size that is probed
PRODUCTS = {"float64": 1, "float32": 2, "bfloat16_dot": 4, "float16": 0, "int8_pairs": 8, "int8_dot": 16}


def limits(flags=()):
    return Limits(lambda names, size: RATES[size] if size else max(map(PRODUCTS.get, names)), [100, 1000], flags)


def work(read=0, written=0, flops=0, bits=32):
    return Work(read + written, flops, read, written, flops, bits)


@pytest.mark.parametrize(
    ("given", "limit"),
    [
        (work(read=100, written=50), Limit(0.1, "L1 reads")),
        (work(read=101), Limit(0.101, "L1 reads")),  # One byte too many doesn't empty the cache.
        (work(read=100, written=600), Limit(5, "L2 writes")),
        (work(read=2100, flops=100), Limit(100, "memory reads")),
        (work(read=100, flops=16, bits=64), Limit(16, "64-bit products")),
        (work(flops=16, bits=32), Limit(8, "32-bit products")),
        (work(flops=16, bits=16), Limit(4, "16-bit products")),
        (work(flops=16, bits=8), Limit(1, "8-bit products")),
    ],
)
def test_the_slowest_resource_binds(given, limit):
    assert limits().of(given) == limit


def test_no_limit_is_claimed_for_a_matrix_unit():
    assert limits(["amx_tile"]).of(work(flops=16, bits=16)) is None


def test_a_beaten_limit_is_measured_again_and_never_clamped():
    rates = iter([1, 4])
    recovered = timing("ours", [4])
    set_share(recovered, work(flops=8), Limits(lambda names, size: next(rates), []))
    assert recovered.share_of_limit == 0.5
    beaten = timing("ours", [2])
    set_share(beaten, work(flops=8), limits())
    assert beaten.share_of_limit is None
    assert "2.00 times" in beaten.no_limit


def test_the_probes_build_for_every_instruction_set_and_run_for_this_one(monkeypatch):
    require("avx2" in cpu_flags(), "a host with AVX2")
    assert hasattr(probes.build(["avx2", "fma", "avx_vnni"]), "int8_dot")
    assert hasattr(probes.build(["avx2", "fma", "avx512bw", "avx512_vnni", "avx512_bf16", "avx512_fp16"]), "float16")
    assert probes.best_rate(probes.build(cpu_flags()), ["bfloat16_dot", "float16", "int8_pairs", "int8_dot"]) > 0
    assert Limits.of_this_machine().of(work(read=1, written=1, flops=1e12)).cause == "32-bit products"
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(probes.NoProbes, match="C compiler"):
        Limits.of_this_machine()


def plan_of(op, *workloads):
    texts = [json.dumps(workload) for workload in workloads]
    return RunPlan(Request(backends=["numpy"], ops=[op], suite="benchmark", workloads=texts))


@pytest.fixture(scope="module")
def operations():
    return Catalog.load(()).operations


def test_attention_counts_no_hidden_score_or_key():
    rules = {"causal": ["none", "top_left", "bottom_right"], "window": [0, 2, 9], "T": "float32"}
    plan = plan_of("attention", {"b": 1, "h": 1, "g": 1, "d": 1, "m": [1, 5, 12], "n": [5, 7], **rules})
    [op] = plan.ops
    assert len(plan.tasks) == 54
    for task in plan.tasks:
        scope = task.case.scope(op)
        m, n, causal, window = (scope[name] for name in ("m", "n", "causal", "window"))
        back = np.arange(m)[:, None] + (n - m) * (causal == "bottom_right") - np.arange(n)
        seen = (causal == "none") | ((back >= 0) & (back < (window or 99)))
        found = work_of(op, task.case, Contract())
        assert 0 < found.least_flops <= 4 * seen.sum()
        assert found.least_read <= 4 * (seen.any(1).sum() + 2 * seen.any(0).sum()) + 1e-9
        assert found.least_flops == 4 * seen.sum() or window or m > n


def test_packed_weights_count_as_they_lie(operations):
    op = operations["quantized_matmul"]
    [case] = [case for case in choose_cases([op], "benchmark") if "decode" in case.id and "q4_0" in case.id]
    found = work_of(op, case, Contract())
    assert (found.least_read, found.operand_bits) == (4 * 4096 + 4096 * 4096 // 32 * 18, 8)


def script(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / name))


def test_the_headline_sets_have_their_workloads(monkeypatch, operations):
    ids = [case.id for case in choose_cases(operations.values(), "benchmark")]
    sets = script(monkeypatch, "headline")["SETS"]
    older, layers = ([*filter(keyword_filter(sets[name][0]), ids)] for name in ("older", "layers"))
    assert len(older) == 18
    counts = {op: sum(id.startswith(f"{op}/") for id in layers) for op in {id.partition("/")[0] for id in layers}}
    assert counts == {"attention": 9, "quantized_matmul": 8, "conv2d": 3, "swiglu": 6, "rope": 9}


def test_the_scripts_name_our_backend_as_its_reports_do(monkeypatch):
    shared = script(monkeypatch, "against_peers.py")
    ours = shared["our_backend"](shared["parser"]("").parse_args(["--avx2", "--int8"]))
    assert [source.label for source in RunPlan(Request(backends=[ours], ops=["exp"])).backends] == [ours]


def test_each_random_layer_is_one_valid_call(monkeypatch):
    for op, drawn in script(monkeypatch, "random_shapes.py")["draw_sets"](0, 12)["layers"].items():
        plan = plan_of(op, *drawn)
        assert len(plan.tasks) == 12
        for task in plan.tasks:
            plan.ops[0].validate(task.case.blank_arrays(plan.ops[0])[0], task.case.attributes)


def test_random_shapes_go_only_to_the_peers_that_have_the_operation(monkeypatch):
    peers_of = script(monkeypatch, "against_peers.py")["peers_of"]
    assert peers_of(["exp", "rope"], ["plain-numpy"]) == {"exp": ["plain-numpy"], "rope": []}
