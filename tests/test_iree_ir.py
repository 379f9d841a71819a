"""The layer that kernels are written in, and how its programs are told apart."""

import importlib

import numpy as np
import pytest

from opgauge_iree import cache
from opgauge_iree.cpu import isa
from opgauge_iree.cpu.device import CpuDevice
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.plan import Grid, Program


def test_programs_that_differ_in_anything_have_different_names():
    def kernel(module):
        scope = {"__name__": module}
        exec("def _copy(): pass", scope)
        return scope["_copy"]

    programs = [
        Program(kernel(module), ("float32", *scalars), (("size", size),))
        for module in ("here", "there")
        for scalars in (["index"], ["f32"], ["index", "f32"], ["f32", "index"], [None])
        for size in (1, "1")
    ]
    assert len({program.name for program in programs}) == len(programs)


def test_conversions_read_integers_as_unsigned_unless_told():
    def convert(task, words, floats, back, size):
        word = task.read(words)
        values = [word.to("f32"), word.to("f32", signed=True), word.to("i8").to("f32"), size.to("f32")]
        for i, value in enumerate(values):
            task.write(floats + i, value)
        task.write(back, values[0].to("i32"))

    target = CpuTarget(isa.host(), 1)
    words, floats, back = np.array([2**32 - 256], np.uint32), np.zeros(4, np.float32), np.zeros(1, np.uint32)
    plan = target.new_plan(["words", "floats", "back"], [words, floats, back])
    plan.launch(convert, Grid(1), *plan.arrays, 3 * 2**31)
    kernel = CpuDevice(target, lambda program: cache.compile_module(target.module(program), target.flags)).load(plan)
    kernel.run([words], [floats, back])
    assert (floats.tolist(), back.tolist()) == ([2**32 - 256, -256, 0, 3 * 2**31], [2**32 - 256])
    kernel.run([np.array([200], np.uint32)], [floats, back])
    assert floats[2] == 200


@pytest.mark.parametrize(("flags", "has_it"), [("avx512f avx512_bf16", True), ("avx512f", False)])
def test_bfloat16_instructions_are_found_with_an_older_numpy(monkeypatch, tmp_path, flags, has_it):
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    monkeypatch.delitem(features, "AVX512BF16", raising=False)
    monkeypatch.setattr(isa, "_CPU_INFO", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flags}\n")
    assert ("AVX512BF16" in isa._host_features()) == has_it
