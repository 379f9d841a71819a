"""The same kernels on other instruction sets, on Vulkan, and compiled for CUDA."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from opgauge.cases.selection import choose_cases, keyword_filter
from opgauge_iree import cache
from opgauge_iree.backend import plan_call
from opgauge_iree.cpu import isa
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.gpu import plan as gpu_plan
from opgauge_iree.gpu.target import CUDA_ARCHITECTURES, GpuTarget
from support import (
    COSTLY_GROUPS,
    FEWER_LAYERS,
    ROOT,
    assert_all_conform,
    has_device,
    iree_operations,
    operations,
    require,
    statuses,
    vectors,
)
from test_iree_cpu import RNG, assert_conforms

DEFAULT_CASES = len(choose_cases(iree_operations()))

# Every program, with its tails, in a time that emulation allows. .ci/full runs the whole suite.
SUBSET = f"not (thresholds or long or large or hard_data or row_tails or sorted or {COSTLY_GROUPS}) and {FEWER_LAYERS}"
SUBSET += " or :66003/ and (_sum or softmax) or middle_thresholds and /n:513/"
SUBSET += " or softmax/large and /n:4099/ or /d:128256/"
EMULATED = os.environ.get("OPGAUGE_EMULATED_CASES", SUBSET)


def programs(target, cases):
    def plan(case):
        op = operations()[case.op]
        return plan_call(target, op, *case.blank_arrays(op), case.attributes)

    return list(dict.fromkeys(launch.program for case in cases if not case.refused for launch in plan(case).launches))


def emulated_cases(target):
    cases = choose_cases(iree_operations())
    is_chosen = keyword_filter(EMULATED)
    chosen = [case for case in cases if is_chosen(case.id)]
    assert {p.name for p in programs(target, cases)} - {p.name for p in programs(target, chosen)} == set()
    return chosen


def assembly(target, program, folder, suffix):
    folder = folder / program.name
    cache.compile_module(target.module(program), [*target.flags, f"--iree-hal-dump-executable-files-to={folder}"])
    [path] = folder.glob(f"*{suffix}")
    return path


def has_vulkan():
    return has_device("vulkan")


@pytest.mark.parametrize("vector", vectors("tile_sizes"))
def test_the_gpu_tile_rule(vector):
    sizes = (vector[name] for name in ("device_bytes", "queries", "vectors", "dim", "element_bytes"))
    assert list(gpu_plan.search_tile(*sizes)) == vector["tile"]


@pytest.mark.parametrize(
    ("name", "registers"),
    [
        pytest.param("x86-64-v2", "%xmm", marks=pytest.mark.full),
        pytest.param("x86-64-v3", "%ymm", marks=pytest.mark.slow),
        pytest.param("x86-64-v4-vbmi", "%zmm", marks=pytest.mark.slow),
        pytest.param("aarch64", r"v\d+\.(4s|16b|2d|8h)", marks=pytest.mark.full),
    ],
)
def test_kernels_use_the_vector_registers(tmp_path, name, registers):
    target = CpuTarget(isa.ISAS[name], 2)
    every = programs(target, choose_cases(iree_operations()))
    # The encoder of nvfp4 has only 8 lanes, so another format stands for that kernel.
    kernels = {program.kernel: program for program in reversed(every) if ("format", "nvfp4") not in program.options}
    for kernel, program in kernels.items():
        text = assembly(target, program, tmp_path, ".s").read_text()
        fewest = {"finish_search": 0, "_convert": 8}.get(kernel.__name__, 11)  # One sorts heaps, and one only copies.
        assert len(re.findall(registers, text)) >= fewest, program.name
        assert not re.search({"x86-64-v2": "%[yz]mm", "x86-64-v3": "%zmm"}.get(name, "%none"), text)


def test_bfloat16_products_use_the_dot_product_of_pairs(tmp_path):
    target = CpuTarget(isa.ISAS["x86-64-v4-bf16"], 2)
    [program] = programs(target, [c for c in choose_cases([operations()["matmul"]]) if "long/bfloat16" in c.id])
    assert "vdpbf16ps" in assembly(target, program, tmp_path, ".s").read_text()


@pytest.mark.parametrize(("cpu", "best"), [("AMD EPYC 9654", "x86-64-v4-bf16"), ("Intel(R) Xeon(R)", "x86-64-v4-vbmi")])
def test_the_default_target_goes_by_the_maker_too(monkeypatch, cpu, best):
    monkeypatch.setattr(isa, "missing", lambda each: each.architecture != "x86_64")
    monkeypatch.setattr(isa, "cpu_name", lambda: cpu)
    assert isa.host().name == best


def test_a_target_that_the_host_cannot_run_is_refused(project):
    foreign = next(name for name, each in isa.ISAS.items() if isa.missing(each))
    assert f"{foreign} can't run here" in project.command("run", "-b", f"iree-cpu:target={foreign}", status=2)
    assert "has no target 'avx'" in project.command("run", "-b", "iree-cpu:target=avx", status=2)


@pytest.mark.parametrize(
    ("architecture", "every_variant"),
    [
        *(pytest.param(architecture, False, marks=pytest.mark.slow) for architecture in CUDA_ARCHITECTURES),
        pytest.param("sm_80", True, marks=pytest.mark.full),
    ],
)
def test_cuda_kernels_compile(tmp_path, architecture, every_variant):
    require(shutil.which("ptxas"), "ptxas")
    target = GpuTarget(architecture)
    every = programs(target, choose_cases(iree_operations(), "all"))

    def check(program):
        ptx = assembly(target, program, tmp_path, ".ptx")
        assert f".target {architecture}" in ptx.read_text()
        if program.kernel.__name__ in ("_attend", "merge_tile", "_layer_norm", "_sum_rows"):
            assert ".shared" in ptx.read_text()
        for gpu in ("sm_80", "sm_90") if every_variant else [architecture]:
            subprocess.run(["ptxas", f"-arch={gpu}", ptx, "-o", ptx.with_suffix(".cubin")], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, every if every_variant else {p.kernel: p for p in reversed(every)}.values()))


@pytest.mark.slow
def test_avx2_conforms(project):
    require(not isa.missing(isa.ISAS["x86-64-v3"]), "a host with AVX2")
    report = project.run("-b", "iree-cpu:target=x86-64-v3", "-k", EMULATED, "--timeout", 300)
    assert_all_conform(report, len(emulated_cases(CpuTarget(isa.ISAS["x86-64-v3"], 2))))


@pytest.mark.slow
def test_vulkan_conforms(project, vulkan):
    """llvmpipe takes seconds to compile each program, so a few operations stand for the others' 16-bit types."""
    keyword = f"({SUBSET}) and (not float16 or layer_norm/ or gelu/ or (matmul/ and not _matmul/))"
    report = project.run("-b", "iree-vulkan", "-k", keyword, "--timeout", 300)
    assert_all_conform(report, sum(map(keyword_filter(keyword), (c.id for c in emulated_cases(GpuTarget("vulkan"))))))
    device = report["environment"]["backends"]["iree-vulkan"]
    assert ("a software device" in device) == ("llvmpipe" in device)


def test_cuda_conforms_where_there_is_a_gpu(project):
    if "unavailable" in project.command("list", "backends", "-b", "iree-cuda"):
        assert "it needs an NVIDIA GPU" in project.command("run", "-b", "iree-cuda", status=2)
        pytest.skip("needs an NVIDIA GPU")
    assert_all_conform(project.run("-b", "iree-cuda"), DEFAULT_CASES)


@pytest.mark.parametrize("k", [1, 40, 700])
def test_a_gpu_search_merges_short_tiles(vulkan, monkeypatch, k):
    monkeypatch.setattr(gpu_plan, "search_tile", lambda *sizes: (4, 300))
    queries, others = RNG.integers(-2, 3, (2, 610, 3)).astype(np.float32)  # with many ties
    assert_conforms("iree-vulkan", "knn", queries[:9], np.asfortranarray(others), k=k, metric="l2")


def test_work_past_the_largest_grid(gpu, monkeypatch):
    rows = RNG.standard_normal((gpu_plan.MAX_GROUPS + 9, 65), np.float32)  # a workgroup each
    assert_conforms(gpu, "l2_normalize", rows, axis=1)
    monkeypatch.setattr(gpu_plan, "MAX_GROUPS", 3)
    assert_conforms(gpu, "knn", rows[:70], rows[:300], k=5, metric="l1")


def test_a_software_devices_loop_limit_is_never_silent(vulkan):
    x = np.ones((1, 128 * 40_000), np.float32)
    try:
        assert_conforms("iree-vulkan", "l2_normalize", x, axis=1)
    except NotImplementedError as error:
        assert "more loop turns than" in str(error)


@pytest.mark.slow
def test_bundles_that_do_not_fit_are_refused(project):
    project.command("compile", "-b", "iree-cpu", "--op", "two_sum", "-o", "good.bundle")

    def refusal(backend, op="two_sum"):
        return project.command("run", "-b", backend, "--op", op, status=2)

    assert statuses(project.run("-b", "iree-cpu:bundle=good.bundle", "--op", "two_sum")).keys() == {"pass"}
    assert "is for iree-cpu, not iree-vulkan" in refusal("iree-vulkan:bundle=good.bundle")
    assert "not x86-64" in refusal("iree-cpu:bundle=good.bundle,target=x86-64")
    assert "compile it again without --op" in refusal("iree-cpu:bundle=good.bundle", "pack_uint32")
    with (
        zipfile.ZipFile(project.path / "good.bundle") as good,
        zipfile.ZipFile(project.path / "old.bundle", "w") as old,
    ):
        old.writestr("manifest.json", good.read("manifest.json").replace(cache.fingerprint().encode(), b"0"))
    assert "is stale" in refusal("iree-cpu:bundle=old.bundle")
    project.write("cut.bundle", (project.path / "good.bundle").read_bytes()[:-40])
    assert "damaged" in refusal("iree-cpu:bundle=cut.bundle")


@pytest.mark.slow
def test_aarch64_conforms_from_a_bundle(project):
    folder = os.environ.get("OPGAUGE_AARCH64")
    require(folder, "OPGAUGE_AARCH64, a folder made by .ci/aarch64-python")
    chosen = emulated_cases(CpuTarget(isa.ISAS["aarch64"], 2))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
    subprocess.run([*install, "--target", f"{folder}/site", ROOT], check=True)
    project.command("compile", "-b", "iree-cpu:target=aarch64", "-o", "arm.bundle")
    backend = "-b", "iree-cpu:bundle=arm.bundle", "--timeout", 600
    report = project.run(*backend, "-k", EMULATED, env=os.environ | {"OPGAUGE_KERNEL_PYTHON": f"{folder}/python"})
    assert_all_conform(report, len(chosen))
    assert "aarch64" in report["environment"]["backends"]["iree-cpu:bundle=arm.bundle"]

    # On a board the judge runs there too.
    report = project.run(*backend, "--op", "two_sum", "-k", "tails", python=f"{folder}/python")
    assert statuses(report).keys() == {"pass"}
    assert "aarch64" in report["environment"]["platform"]

    # On the default processor of QEMU 7.2, OpenBLAS picks code that is wrong there.
    starter = Path(folder, "python").read_text().replace("-cpu neoverse-n1", "")
    broken = project.write("python", starter.replace(f"{Path(folder).resolve()}/python", f"{project.path}/python"))
    broken.chmod(0o755)
    refusal = project.command("run", *backend, "--op", "two_sum", "-k", "tails", python=broken, status=2)
    assert "NumPy gives a wrong float64 product" in refusal
