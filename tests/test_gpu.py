"""The host's side of the GPU backends, and what their kernels ask of a device."""

import ctypes
import dataclasses
import itertools
import multiprocessing
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import iree.runtime as rt
import numpy as np
import pytest

import opgauge
from opgauge.cases.selection import choose_cases
from opgauge_iree import cache
from opgauge_iree.backend import GpuBackend, plan_call
from opgauge_iree.gpu import cuda, memory, spirv
from opgauge_iree.gpu.discovery import Found, choose_device, find_device
from opgauge_iree.gpu.runtime import GpuRuntime
from opgauge_iree.gpu.target import CUDA_ARCHITECTURES, GpuTarget
from opgauge_iree.kernels import norms
from support import operations, require
from test_iree_cpu import CODES, RNG, SIGMOID, assert_conforms
from test_targets import assembly, programs

FLOAT16 = np.ones(3, np.float16)


def cases_of(name, part=""):
    return [case for case in choose_cases([operations()[name]]) if part in case.id]


def changed(device, **replacements):
    """A device whose real report has other values in some fields."""
    report = device.report
    for field, value in replacements.items():
        report, count = re.subn(rf"\b({field}(=|: ))\S+", rf"\g<1>{value}", report)
        assert count == 1
    return dataclasses.replace(device, report=report)


def use_poorer_device(monkeypatch, **replacements):
    poorer = changed(find_device("vulkan", None), **replacements)
    monkeypatch.setattr("opgauge_iree.backend.find_device", lambda *_: poorer)


def test_the_loader_is_asked_what_iree_leaves_out(vulkan):
    device = find_device("vulkan", None)
    assert 2**27 <= device.buffer_bytes < 2**32  # Vulkan's least, and the most that the field holds
    for feature in ("shaderFloat64", "shaderInt64", "shaderInt16", "shaderSignedZeroInfNanPreserveFloat32"):
        assert re.search(f"{feature}={'yes' if device.is_software else '(yes|no)'}", device.report)


@pytest.mark.parametrize(
    ("feature", "name", "x"),
    [
        ("shaderInt8", "pack_uint32", CODES),
        ("storageBuffer8BitAccess", "pack_uint32", CODES),
        ("shaderInt16", "exp", FLOAT16),
        ("storageBuffer16BitAccess", "exp", FLOAT16),
        ("shaderFloat64", "compensated_sum", np.ones(3)),
        ("shaderInt64", "compensated_sum", np.ones(3)),
        ("shaderSignedZeroInfNanPreserveFloat64", "compensated_sum", np.ones(3)),
    ],
)
def test_what_a_device_lacks_is_refused_with_the_reason(vulkan, monkeypatch, feature, name, x):
    use_poorer_device(monkeypatch, **{feature: "no"})
    with pytest.raises(NotImplementedError, match=f"lacks {feature}$"):
        opgauge.kernel("iree-vulkan", name)(x)
    assert opgauge.kernel("iree-vulkan", "compensated_sum")(np.ones(3, np.float32)) == 3


def test_a_kernel_that_fails_to_load_is_no_refusal(gpu, monkeypatch):
    other = GpuTarget("sm_80" if gpu == "iree-vulkan" else "vulkan")
    compiled = cache.compiled
    monkeypatch.setattr(cache, "compiled", lambda _, program: compiled(other, program))
    with pytest.raises(RuntimeError) as raised:
        opgauge.kernel(gpu, "compensated_sum")(np.ones(3))
    assert raised.type is RuntimeError  # NotImplementedError is one too


def test_arrays_stay_within_the_range_of_a_buffer(vulkan, monkeypatch):
    use_poorer_device(monkeypatch, maxStorageBufferRange=16000)
    assert_conforms("iree-vulkan", "exp", np.ones(4000, np.float32))
    with pytest.raises(NotImplementedError, match=r"x takes 16,004 bytes, and the maxStorageBufferRange .* 16,000"):
        opgauge.kernel("iree-vulkan", "exp")(np.ones(4001, np.float32))
    vectors = RNG.standard_normal((1000, 3), np.float32)
    assert_conforms("iree-vulkan", "knn", vectors[:9], vectors, k=5, metric="l1")  # in narrower tiles


def test_the_default_vulkan_device_is_the_best_that_iree_can_use(vulkan):
    real = find_device("vulkan", None)
    software, integrated, discrete = (
        dataclasses.replace(changed(real, type=kind), name=kind) for kind in ("cpu", "integrated-gpu", "discrete-gpu")
    )
    # The words of IREE's iree_hal_vulkan_append_baseline_report.
    below = discrete.report.replace("1.3]: supported\n", "1.3]: unsupported\n  missing: Vulkan API 1.3\n")
    old = dataclasses.replace(discrete, name="old", report=below)
    assert choose_device([old, software, integrated, discrete], None) is discrete
    assert choose_device([old, software, integrated], None) is integrated
    assert choose_device([old, software], None) is software
    assert choose_device([discrete, software], "1") is software
    with pytest.raises(opgauge.SetupError, match=r"old lacks what IREE needs: Vulkan API 1\.3"):
        choose_device([discrete, old], "old")


def test_subgroups_are_used_only_where_their_size_is_certain(vulkan):
    real = find_device("vulkan", None)
    assert changed(real, minSubgroupSize=16, maxSubgroupSize=16).subgroup == 16
    assert changed(real, minSubgroupSize=32, maxSubgroupSize=64).subgroup is None
    assert changed(real, operations="0x00000001").subgroup is None


@pytest.mark.parametrize(
    ("capability", "best"), [("9.0", "sm_80"), ("10.0", "sm_80"), ("8.6", "sm_80"), ("7.5", "sm_70")]
)
def test_cuda_picks_a_target_that_compiles(capability, best):
    report = f"- gpu-compute-capability: {capability}\n- total-memory: {80 << 30} bytes\n"
    assert Found("cuda", 1, "GPU", report).targets()[0] == GpuTarget(best, 80 << 30)


def test_a_library_is_found_under_its_alias(tmp_path):
    require(shutil.which("gcc"), "gcc")
    library = tmp_path / "libanswer.so.1"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libanswer.so.1", "-o", library]
    subprocess.run(command, input=b"int answer(void) { return 42; }", check=True)
    with pytest.raises(OSError, match=r"libanswer\.so\.1"):
        cuda.load_under_alias("libanswer.so.1", "libanswer.so")
    cuda.load_under_alias(str(library), "libanswer.so")
    assert ctypes.CDLL("libanswer.so").answer() == 42


def test_a_kernel_can_be_called_from_any_thread(gpu):
    total = opgauge.kernel(gpu, "compensated_sum")
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda n: total(np.ones(n, np.float32)), [5, 6, 7] * 4)] == [5, 6, 7] * 4


def in_a_fork(function):
    """The status of a child that calls it: 0 if it returns, 1 if it raises, and None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(20)
    status = child.exitcode
    child.kill()
    return status


def test_a_forked_child_gets_an_error_and_not_a_hang(gpu):
    total = opgauge.kernel(gpu, "compensated_sum")
    x = np.ones(3, np.float32)
    assert total(x) == 3

    def call():
        with pytest.raises(RuntimeError, match="opened before a fork"):
            total(x)

    assert in_a_fork(call) == 0


def test_transfers_share_one_staging_buffer_that_the_host_caches(gpu, monkeypatch):
    monkeypatch.setattr(Found, "shares_memory", False)
    assert_conforms(gpu, "sigmoid_qu8", CODES[:, :37], **SIGMOID)
    runtime = GpuRuntime(find_device(gpu.removeprefix("iree-"), None))
    staging = []
    for size in (1000, 3, 999):
        sent = RNG.integers(256, size=size, dtype=np.uint8)
        runtime.fetch(runtime.send(sent), fetched := np.empty_like(sent))
        assert (fetched == sent).all()
        staging.append(runtime._staging)
    assert staging[0] is staging[1] is staging[2]
    assert staging[0].memory_type() & int(rt.MemoryType.HOST_CACHED)


def test_an_element_that_no_kernel_writes_keeps_its_poison(gpu):
    backend = GpuBackend(gpu.removeprefix("iree-"), CUDA_ARCHITECTURES)
    op = operations()["exp"]
    kernel = backend.prepare(op, {"x": np.dtype(np.float32)}, {})
    x = np.zeros(9, np.float32)
    assert (kernel.run([x], [np.full_like(x, 7)])[0] == 1).all()
    never_called = kernel.upload([x], [np.full_like(x, 7)])
    assert (kernel.download(never_called)[0] == 7).all()


@pytest.mark.parametrize(("name", "dtype", "bits"), [("exp", "float16", 32), ("two_sum", "float64", 64)])
def test_shaders_ask_for_nan_infinity_and_signed_zeros(tmp_path, name, dtype, bits):
    target = GpuTarget("vulkan")
    [program] = programs(target, cases_of(name, f"/{dtype}"))
    shader = assembly(target, program, tmp_path, ".spirv.mlir").read_text()
    assert re.search(r"vce<[^>]*SignedZeroInfNanPreserve[^>]*SPV_KHR_float_controls", shader)
    assert f"shaderSignedZeroInfNanPreserveFloat{bits}" in spirv.needed_features(cache.compiled(target, program))


def test_ptx_fuses_products_but_not_exact_sums(tmp_path):
    def float_instructions(name, part):
        target = GpuTarget("sm_80")
        ptx = assembly(target, programs(target, cases_of(name, part))[0], tmp_path, ".ptx").read_text()
        return re.findall(r"\b((?:fma|mul|add|sub)[.\w]*)\.f32", ptx)

    assert float_instructions("matmul", "long/float32").count("fma.rn") >= 32  # A thread has 8 by 4 states.
    assert set(float_instructions("two_sum", "/float32")) == {"add.rn", "sub.rn"}  # which ptxas may not fuse either


def test_a_stack_of_small_products_takes_a_thread_for_each_element(gpu):
    case = cases_of("matmul", ":66003/b_stack")[0]
    op = operations()["matmul"]
    [launch] = plan_call(GpuTarget("vulkan"), op, *case.blank_arrays(op), {}).launches
    assert launch.grid.tasks == 516  # of 128 threads
    a = RNG.standard_normal((2, 1, 5, 3), np.float32)
    assert_conforms(gpu, "matmul", a, RNG.standard_normal((9, 3, 7), np.float32))


@pytest.mark.parametrize("name", ["rms_norm", "l2_normalize"])
def test_the_default_suite_sees_a_reduction_without_its_last_barrier(vulkan, monkeypatch, tmp_path, name):
    if not find_device("vulkan", None).is_software:
        pytest.skip("only a software device loses this race every time")
    [case] = cases_of(name, "many_rows")
    inputs = case.draw(case.generator(0))
    assert_conforms("iree-vulkan", name, *inputs, **case.attributes)

    # The path that rescales has barriers of its own, which would stand in for the lost one. No row here needs it.
    monkeypatch.setattr(norms, "_rarely", lambda *_: [False])
    barrier = memory.barrier
    kept = itertools.cycle([True, True, False])
    monkeypatch.setattr(memory, "barrier", lambda: next(kept) and barrier())
    monkeypatch.setenv("OPGAUGE_CACHE_DIR", str(tmp_path))
    with pytest.raises(AssertionError):
        assert_conforms("iree-vulkan", name, *inputs, **case.attributes)
