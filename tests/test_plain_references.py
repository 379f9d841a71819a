"""A spec with only a reference gets a bound that passes right kernels and fails wrong ones, with no slack or gate."""

import importlib.util
import json
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special

from in_process import cases_of, failures, status_of, verdicts
from opgauge import implements
from opgauge.spec.reader import load_specs
from opgauge.user_imports import import_file
from support import ROOT, require

REFERENCES = ROOT / "tests" / "data" / "plain" / "references.py"
kernels = import_file(ROOT / "tests" / "kernels" / "for_plain_specs.py")
hardware, parts = kernels.hardware, kernels.parts
F32 = np.float32


class Subject(NamedTuple):
    arrays: str  # of the spec; an array without a dtype has T
    rest: str  # its other keys
    right: dict
    wrong: dict
    dtypes: str = "float32"


def at(precision, kernel, **options):
    return implements("plain", precision=precision)(partial(kernel, **options))


def in_tf32(x):
    return hardware.keep_bits(x, 10)


def in_float32(kernel):
    return lambda x: kernel(x.astype(F32)).astype(x.dtype)


def one_pass(x):
    return x.mean(-1), np.maximum((x * x).mean(-1) - x.mean(-1) ** 2, 0)


def without_last(terms):
    return parts.pairwise(terms[..., : -1 if terms.shape[-1] > 1000 else None])


ROWS = """
defaults: {m: 5, n: 37}
cases:
  lengths: {n: [1, 2, 33, 1031]}
  hard_data: {into: x, n: 300}
  long: {n: 4099, x: [constant, uniform, {normal: {mean: 100}}, {one_hot: {background: 1e-3}}]}
"""
ROPE = Subject(
    "x [n, d], positions:int32 [n] index 131072 -> [n, d]",
    "defaults: {n: 64, d: 128}\ncases: {sizes: {d: [2, 80, 128]}, hard_data: {n: 16}}",
    right={"by a power": kernels.rope, "by exp": partial(kernels.rope, by_exp=True)},
    wrong={
        "one position late": partial(kernels.rope, shift=1),
        "another base": partial(kernels.rope, base=10001),
        "float16 frequencies": partial(kernels.rope, angles_in=np.float16),
        "float16 frequencies, at half": at("half", kernels.rope, angles_in=np.float16),
    },
    dtypes="float32, bfloat16",
)
SUBJECTS = {
    "attention": Subject(
        "q [h, m, d], k [h, n, d], v [h, n, d] -> [h, m, d]",
        """
attributes: {causal: {type: bool, values: [false, true]}}
defaults: {h: 2, m: 17, n: 70, d: 64}
cases:
  sizes: {each: [{n: 1}, {m: 1, n: 1031}, {m: 130, n: 130}, {d: 8}]}
  peaked: {q: {normal: {std: 8}}}
  hard_data: {turns: causal}
""",
        right={"flash": kernels.flash_attention, "narrow blocks": partial(kernels.flash_attention, block=16)},
        wrong={
            "not rescaled": partial(kernels.flash_attention, rescaled=False),
            "sees one key ahead": partial(kernels.flash_attention, reach=1),
            "ragged keys dropped": partial(kernels.flash_attention, ragged_keys=False),
            "bfloat16 scores": partial(kernels.flash_attention, scores_in=parts.BF16),
        },
        dtypes="float16, bfloat16",
    ),
    "rope": ROPE,
    "rope_by_complex_numbers": ROPE,
    "packed_dot": Subject(
        "weights:q4_0 [n, bytes], activations:q8_0 [bytes // 18 * 34] -> :float32 [n]",
        "sizes: {bytes: {multiple_of: 18}}\ncases: {depths: {n: 9, bytes: [18, 36, 126, 2304, 8064]}}",
        right={"ggml": at("accurate", kernels.packed_dot)},
        wrong={
            "zero at 7": partial(kernels.packed_dot, zero=7),
            "scales multiplied in float16": partial(kernels.packed_dot, scales_in=np.float16),
            "the same, at int8": at("int8", kernels.packed_dot, scales_in=np.float16),
        },
        dtypes="",
    ),
    "packed_product": Subject(
        "weights:q4_0 [n, bytes], x [bytes // 18 * 32] -> [n]",
        """
sizes: {bytes: {multiple_of: 18}}
defaults: {n: 40, bytes: 72}
cases: {depths: {bytes: [18, 126, 2304]}, hard_data: {}}
""",
        right={"ggml": at("int8", kernels.packed_product)},
        wrong={
            "int8 not declared": kernels.packed_product,
            "five bits": at("int8", kernels.packed_product, top=15),
            "zero at 7": at("int8", kernels.packed_product, zero=7),
        },
    ),
    "product_and_group_norm": Subject(
        "x [m, k], w [k, n] -> [m, n]",
        "defaults: {m: 4, k: 8192, n: 256}\ncases: {deep: {}}",
        right={
            "BLAS": kernels.product_and_group_norm,
            "serial": partial(kernels.product_and_group_norm, product=partial(parts.matmul_in_blocks, depth=1)),
            "three TF32 parts": partial(
                kernels.product_and_group_norm,
                product=lambda a, b: hardware.tensor_core(hardware.three_tf32_pairs(a, b), depth=8),
            ),
        },
        wrong={
            "divides by n - 1": partial(kernels.product_and_group_norm, ddof=1),
            "the same, at tf32": at("tf32", kernels.product_and_group_norm, ddof=1),
            "TF32": partial(kernels.product_and_group_norm, product=lambda a, b: in_tf32(a) @ in_tf32(b)),
        },
    ),
    "standardize": Subject(
        "x [m, n] -> [m, n]",
        "defaults: {m: 5, n: 4099}\ncases: {offset: {x: {normal: {mean: 1e4}}}}",
        right={name: partial(kernels.standardize, total=getattr(parts, name)) for name in ("serial", "lane_sums")},
        wrong={"zeros": np.zeros_like, "one pass": partial(kernels.standardize, moments=one_pass)},
        dtypes="float32, float64",
    ),
    "floor_of_half": Subject(
        "x [m, n] -> [m, n]",
        "cases: {whole: {x: {integers: {low: -99, high: 99}}}, others: {x: [normal, wide]}}",
        right={"floor": kernels.floor_of_half},
        wrong={"one less at whole numbers": partial(kernels.floor_of_half, floor=lambda x: np.ceil(x) - 1)},
    ),
    "cross_entropy": Subject(
        "x [m, n], labels:int64 [m] index n -> [m]",
        ROWS,
        right={"serial": kernels.cross_entropy, "fast": at("fast", kernels.cross_entropy, exp=hardware.fast_exp)},
        wrong={
            "last term dropped": partial(kernels.cross_entropy, total=without_last),
            "float16 table": partial(kernels.cross_entropy, exp=partial(hardware.float16_table, np.exp)),
        },
    ),
    "running_sum": Subject(
        "x [m, n] -> [m, n]",
        ROWS,
        right={"serial": partial(np.cumsum, axis=-1), "by doubling": kernels.scan_by_doubling},
        wrong={"exclusive": lambda x: np.cumsum(x, -1) - x, "float32": in_float32(partial(np.cumsum, axis=-1))},
        dtypes="float32, float64",
    ),
    "looped_sum": Subject(
        "x [m, n] -> [m]",
        "defaults: {m: 9, n: 1031}\ncases: {data: {x: [normal, constant, uniform]}}",
        right={name: getattr(parts, name) for name in ("serial", "backwards", "pairwise", "lane_sums")},
        wrong={"last term dropped": without_last, "float32": in_float32(parts.pairwise)},
        dtypes="float32, float64",
    ),
    "convolution": Subject(
        "x [m, n], taps [k] -> [m, n]",
        "defaults: {m: 2, n: 400, k: 9}\ncases: {hard_data: {k: [9, 301], turns: k}}",
        right={"serial": kernels.convolution, "TF32": at("tf32", kernels.convolution, narrow=in_tf32)},
        wrong={
            "TF32 not declared": partial(kernels.convolution, narrow=in_tf32),
            "not flipped": lambda x, taps: kernels.convolution(x, taps[::-1]),
        },
    ),
    "spectrum": Subject(
        "x [m, n] -> [m, n]",
        ROWS,
        right={"pocketfft": kernels.spectrum},
        wrong={"TF32": partial(kernels.spectrum, narrow=in_tf32)},
    ),
    "whiten": Subject(
        "x [m, n], factors [n, n] -> [m, n]",
        "defaults: {m: 5, n: 24}\ncases: {sizes: {n: [1, 3, 100]}, hard_data: {into: x}}",
        right={"by columns": kernels.whiten},
        wrong={"TF32": partial(kernels.whiten, narrow=in_tf32)},
    ),
    "segment_sum": Subject(
        "x [m, n], segments:int64 [n] index 4 -> [m, 4]",
        ROWS,
        right={"serial": kernels.segment_sum},
        wrong={"TF32": partial(kernels.segment_sum, narrow=in_tf32)},
    ),
    "swiglu": Subject(
        "x [n], gate [n] -> [n]",
        "defaults: {n: 1000}\ncases: {hard_data: {}}",
        right={
            "expit": kernels.swiglu,
            "by tanh": at("fast", kernels.swiglu, sigmoid=lambda x: (1 + hardware.tanh_approx(x / 2)) / 2),
            "each step in 16 bits": at("half", lambda x, gate: x * (gate * parts.in_float32(special.expit, gate))),
        },
        wrong={
            "by tanh, not declared": partial(kernels.swiglu, sigmoid=lambda x: (1 + np.tanh(x / 2)) / 2),
            "hard sigmoid": at("fast", kernels.swiglu, sigmoid=lambda x: np.clip(x / 6 + F32(0.5), 0, 1)),
        },
        dtypes="float32, bfloat16",
    ),
    "gelu": Subject(
        "x [n] -> [n]",
        "defaults: {n: 300}\ncases: {hard_data: {}}",
        right={"erfc": partial(parts.gelu, approximate="none")},
        wrong={level: at(level, parts.gelu, approximate="tanh") for level in ("standard", "fast")},
    ),
}


def array_in_spec(text):
    """From `name:dtype [shape] index end`."""
    head, _, rest = text.strip().partition("[")
    name, _, dtype = head.strip().partition(":")
    shape, _, index = rest.partition("]")
    fields = {"dtype": dtype or "T", "shape": shape.split(", ")}
    if dtype.startswith("q"):
        fields |= {"dtype": "uint8", "blocks": f"'{dtype}'"}
    return name or "y", fields | ({"index": index.split()[1]} if index else {})


def operation(folder, reference, subject):
    inputs, output = subject.arrays.replace("], ", "];").split("->")
    text = f"""
format: 1
op: plain
reference: {REFERENCES}:{reference}
{f"dtypes: {{T: [{subject.dtypes}]}}" if subject.dtypes else ""}
inputs: {json.dumps(dict(map(array_in_spec, inputs.split(";"))))}
outputs: {json.dumps(dict([array_in_spec(output)]))}
{subject.rest}
"""
    (folder / "plain.yaml").write_text(text)
    return load_specs([folder], {})["plain"]


def assert_passes(op, right, seed=0):
    for name, by_case in verdicts(op, right, cases_of(op), seed).items():
        assert not failures(by_case), name
        assert not any("traced" in verdict.note for verdict in by_case.values()), name
        assert [*map(status_of, by_case.values())].count("pass") >= len(by_case) / 2, name


@pytest.mark.slow
@pytest.mark.parametrize("reference", SUBJECTS)
def test_right_kernels_pass(tmp_path, reference):
    assert_passes(operation(tmp_path, reference, SUBJECTS[reference]), SUBJECTS[reference].right)


@pytest.mark.full
@pytest.mark.parametrize("reference", SUBJECTS)
def test_right_kernels_pass_on_20_seeds(tmp_path, reference):
    op = operation(tmp_path, reference, SUBJECTS[reference])
    for seed in range(1, 21):
        assert_passes(op, SUBJECTS[reference].right, seed)


@pytest.mark.parametrize("reference", SUBJECTS)
@pytest.mark.slow
def test_wrong_kernels_fail(tmp_path, reference):
    op = operation(tmp_path, reference, SUBJECTS[reference])
    found = verdicts(op, SUBJECTS[reference].wrong, cases_of(op), until_failure=True)
    assert [name for name, by_case in found.items() if not failures(by_case)] == []


@pytest.mark.slow
def test_pytorchs_attention_passes(tmp_path):
    require(importlib.util.find_spec("torch"), "PyTorch")
    import torch

    def attention(*arrays, causal, backend):
        dtype = getattr(torch, arrays[0].dtype.name)
        q, k, v = (torch.from_numpy(x.astype(F32))[None].to(dtype) for x in arrays)
        with torch.nn.attention.sdpa_kernel(backend):
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return y[0].float().numpy().astype(arrays[0].dtype)

    backends = torch.nn.attention.SDPBackend
    right = {each.name: partial(attention, backend=each) for each in (backends.MATH, backends.FLASH_ATTENTION)}
    assert_passes(operation(tmp_path, "attention", SUBJECTS["attention"]), right)


def test_a_large_error_within_a_wide_bound_is_inconclusive(tmp_path):
    """A serial sum of 4099 numbers near 30,000 can leave the mean off by a standard deviation."""
    rest = "cases: {offset: {m: 5, n: 4099, x: {normal: {mean: 3e4}}}}"
    op = operation(tmp_path, "standardize", Subject("x [m, n] -> [m, n]", rest, {}, {}))
    subjects = {"pass": kernels.standardize, "inconclusive": partial(kernels.standardize, gain=0.85)}
    for status, by_case in verdicts(op, subjects, cases_of(op, lambda case: "/offset/" in case.id)).items():
        assert [*map(status_of, by_case.values())] == [status]


@pytest.mark.parametrize(
    ("reference", "n", "why"), [("through_a_buffer", 40, "TypeError"), ("looped_sum", 9000, "more than 8192 steps")]
)
def test_a_reference_that_cannot_be_traced_gets_an_estimate_and_says_so(tmp_path, reference, n, why):
    op = operation(tmp_path, reference, Subject("x [m, n] -> [m]", f"cases: {{one: {{m: 9, n: {n}}}}}", {}, {}))
    found = verdicts(
        op, {"right": parts.serial, "wrong": lambda x: x[:, 0]}, cases_of(op, lambda case: "/one/" in case.id)
    )
    [right], [wrong] = found["right"].values(), found["wrong"].values()
    assert status_of(right) == "pass"
    for words in (right.note, wrong.fault.reason):
        assert "the bound is only an estimate" in words
        assert why in words
