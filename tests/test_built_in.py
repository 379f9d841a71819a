"""Our kernels and the peers trust a spec's shapes, so they take only specs with the shipped signature."""

import pytest

import opgauge
from opgauge_specs import is_built_in
from support import ROOT, operations


def edited_rms_norm(folder, before, after):
    text = (ROOT / "specs" / "opgauge_specs" / "rms_norm.yaml").read_text()
    assert before in text
    (folder / "rms_norm.yaml").write_text(text.replace(before, after, 1))
    return opgauge.kernel("iree-cpu", "rms_norm", specs=folder)


def test_every_shipped_spec_is_built_in():
    assert all(map(is_built_in, operations().values()))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("shape: [n]", "shape: [1]"),
        ("shape: [n]", "shape: [N]"),
        ("shape: [n]", "shape: [n], optional: true"),
        ("scale: {dtype: T", "scale: {dtype: float16"),
        ("y: {dtype: T, shape: [..., n]", "y: {dtype: T, shape: [...]"),
        ("y: {dtype: T,", "y: {reversed: 1 < 2, dtype: T,"),
        ("T: [float32, ", "T: [float64, float32, "),
        ("type: float, default: 1e-5", "type: float, default: 1e-6"),
        ("attributes:", "attributes:\n  extra: {type: int, default: 0}"),
        ("norm:rms_norm", "norm:l2_normalize"),
        ("cases:", "sizes: {n: {multiple_of: 1}}\ncases:"),
        ("cases:", "refusals: {long: {unsupported: n > 5}}\ncases:"),
    ],
)
def test_an_edited_signature_is_not_run_by_our_kernels(tmp_path, before, after):
    with pytest.raises(opgauge.SetupError, match="iree-cpu has no rms_norm"):
        edited_rms_norm(tmp_path, before, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("ulp: 0.5", "ulp: 2"),
        ("cases:", "# Mine.\ncases:\n  mine: {n: 7}"),
        ("default: 1e-5", "default: 0.00001"),
        ("cases:", "sizes: {n: {max: 99}}\ncases:"),
        ("vary: [0, ", "vary: ["),
        ("{dtype: T, shape: [n],", "{shape: ['n'], optional: no, <<: {dtype: T},"),
    ],
)
def test_other_cases_tolerances_and_spellings_are(tmp_path, before, after):
    assert callable(edited_rms_norm(tmp_path, before, after))
