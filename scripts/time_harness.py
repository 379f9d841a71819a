"""Times the harness itself, through each front. docs/performance.md quotes this."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import psutil

import opgauge

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "tests" / "kernels" / "right.py"
TEST = "import pytest\n@pytest.mark.opgauge(backend='iree-cpu')\ndef test(opgauge_case): opgauge_case.check()\n"


def command(title, folder, *words):
    started, peak = time.perf_counter(), 0
    env = os.environ | {"OPGAUGE_CACHE_DIR": f"{folder}/cache"}
    run = psutil.Popen([sys.executable, "-m", *map(str, words)], cwd=folder, env=env, stdout=subprocess.DEVNULL)
    while True:
        try:
            status = run.wait(1)
            break
        except psutil.TimeoutExpired:
            peak = max(peak, *map(peak_memory, [run, *run.children(recursive=True)]))
    memory = f", largest process {peak >> 10} MB" * bool(peak)
    print(f"{title}: {time.perf_counter() - started:.2f} s{memory}, exit status {status}", flush=True)


def peak_memory(process):
    try:
        return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def best(function, number=1):
    return min(timeit.repeat(function, number=number, repeat=5)) / number


def statistics(size):
    original = np.random.default_rng(0).standard_normal(size, np.float32)
    distorted = original.astype(opgauge.DTYPES["bfloat16"]).astype(np.float32)

    def ours():
        (stats := opgauge.DistortionStats()).update(original, distorted)
        stats.summary()

    mine, theirs = best(ours), best(lambda: np.testing.assert_allclose(distorted, original, rtol=1e-2))
    print(f"all statistics of {size:,} pairs: {mine * 1e3:.3g} ms, {mine / theirs:.2f}x assert_allclose")


def tiny_call(op, *inputs, **attributes):
    kernel = opgauge.kernel("iree-cpu", op)
    result = kernel(*inputs, **attributes)
    arrays = len(inputs) + (len(result) if isinstance(result, tuple) else 1)
    print(f"tiny {op}, {arrays} arrays: {best(lambda: kernel(*inputs, **attributes), 5000) * 1e6:.1f} µs")


if __name__ == "__main__":
    for size in (2**20, 2**24):
        statistics(size)
    x = np.ones((2, 8), np.float32)
    tiny_call("l2_normalize", x, axis=1)
    tiny_call("layer_norm", x, x[0], x[1])
    tiny_call("knn", x, x, k=1, metric="l2")
    limits = {"input_zero_point": 0, "output_zero_point": 0, "output_min": 0, "output_max": 255}
    tiny_call("sigmoid_qu8", x.astype(np.uint8), input_scale=0.1, output_scale=1 / 256, **limits)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(TEST)
        command("opgauge --help", folder, "opgauge", "--help")
        command("default run, cold cache", folder, "opgauge", "run")
        command("default run, warm", folder, "opgauge", "run")
        command("one case", folder, "opgauge", "run", "-b", "iree-cpu", "-k", "two_sum/tails/batch:1/float32")
        for op, variant in [
            ("layer_norm", "float64_inside"),
            ("pairwise_distance", "serial"),
            ("knn", "first_of_ties"),
        ]:
            command(
                f"{op} of a kernel file", folder, "opgauge", "run", "-b", f"{KERNELS}:variant={variant}", "--op", op
            )
        layers = KERNELS.with_stem("right_layers")
        command("attention", folder, "opgauge", "run", "-b", f"{layers}:variant=whole_rows", "--op", "attention")
        command("iree-cpu", folder, "opgauge", "run", "-b", "iree-cpu")
        command("iree-cpu through pytest -n 2", folder, "pytest", "-q", "-n", "2")
        command("every benchmark workload judged", folder, "opgauge", "run", "-b", "iree-cpu", "--suite", "benchmark")
        for dtype in ("float16", "float32"):
            command(f"a sweep of tanh in {dtype}", folder, "opgauge", "sweep", "--op", "tanh", "--dtype", dtype)
        spec = (ROOT / "specs/opgauge_specs/two_sum.yaml").read_text().replace("op: two_sum", "op: many")
        more = f"cases:\n  many: {{batch: {[*range(1, 181)]}, a: {{wide: {{bits: {[*range(100)]}}}}}}}"
        Path(folder, "many.yaml").write_text(spec.replace("cases:", more))
        command("36,134 cases", folder, "opgauge", "run", "-b", "numpy", "--specs", "many.yaml", "--op", "many")
