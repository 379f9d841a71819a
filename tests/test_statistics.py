import functools
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgauge import DTYPES, CascadedSum, DistortionStats
from opgauge.judge import error_sample
from support import array, vectors


def stats_of(original, distorted):
    stats = DistortionStats()
    stats.update(original, distorted)
    return stats


def flat(stats):
    summary = stats.summary()
    return {f"{side}_{k}": v for side in ("l1", "original") for k, v in summary.pop(side).items()} | summary


@pytest.mark.parametrize("vector", vectors("distortion"), ids=lambda vector: vector["name"])
def test_upstream_vectors(vector):
    found = flat(stats_of(array(vector["original"]), array(vector["distorted"])))
    assert {name: found[name] for name in vector["expected"]} == pytest.approx(vector["expected"], rel=1e-5, abs=0)


def by_definition(original, distorted):
    l1 = np.abs(original - distorted).astype(float)
    errors, values = l1[l1 != 0], original.astype(float)
    gaps = np.abs(errors - np.sort(errors)[len(errors) // 2])
    centred = (values - values.mean()) / values.std()
    return {
        "sum_l1": math.fsum(l1),
        "sum_l1_rounded": math.fsum(l1[distorted == 0]),
        "num_sign_flip": np.sum(((original < 0) != (distorted < 0)) & (distorted != 0)),
        "num_zero_distorted": np.sum((original == 0) & (distorted != 0)),
        "geomean_value_div_l1": np.exp(np.log1p(np.abs(values[l1 != 0]) / errors).mean()),
        "weighted_average_l1": np.average(errors, weights=np.exp(4 * (gaps / gaps.max()) ** 2)),
        "l1_variance": l1.var(ddof=1),
        "original_skewness": (centred**3).mean(),
        "original_kurtosis": (centred**4).mean(),
    }


def noisy_pair(size, dtype):
    rng = np.random.default_rng(size)
    original = (rng.exponential(size=size) - 0.3).astype(dtype) * (rng.random(size) > 0.01)
    return original, np.round(original + rng.normal(0, 0.1, size) * (rng.random(size) > 0.3), 2).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1000, 200_003])
def test_many_blocks_match_the_definitions(size, dtype):
    pair = noisy_pair(size, dtype)
    expected, found = by_definition(*pair), flat(stats_of(*pair))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_exact_pairs_are_left_out_wherever_they_lie(share):
    original, distorted = noisy_pair(5000, np.float32)
    distorted = np.where(np.random.default_rng(0).random(5000) < share, original, distorted)
    original.flags.writeable = distorted.flags.writeable = False
    expected, found = by_definition(original, distorted), flat(stats_of(original, distorted))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)


def test_past_the_limit_memory_is_flat_and_merging_still_agrees(monkeypatch):
    monkeypatch.setattr(error_sample, "EXACT_LIMIT", 50_000)
    monkeypatch.setattr(error_sample, "_BATCH", 10_000)
    original, distorted = noisy_pair(3_000_000, np.float32)
    whole, merged = stats_of(original, distorted), DistortionStats()
    for part in (np.s_[:100], np.s_[100:900_000], np.s_[900_000:]):
        merged.merge(stats_of(original[part], distorted[part]))
    assert whole.weighted_average_l1 == pytest.approx(by_definition(original, distorted)["weighted_average_l1"], 1e-4)
    assert merged.weighted_average_l1 == pytest.approx(whole.weighted_average_l1, 1e-12)
    assert len(pickle.dumps(whole)) < original.nbytes / 3


values = st.one_of(st.floats(width=32), st.floats(-4, 4, width=32), st.sampled_from([0.0, 1.0]))


@given(st.lists(st.lists(st.tuples(values, values), max_size=12), max_size=5))
def test_merging_equals_one_pass(parts):
    def of(pairs):
        return stats_of(*np.array(pairs, np.float32).reshape(-1, 2).T)

    merged = DistortionStats()
    for part in parts:
        merged.merge(of(part))
    found, expected = flat(merged), flat(of([pair for part in parts for pair in part]))
    scale = max(abs(expected["original_min"]), abs(expected["original_max"])) if expected["l1_count"] else 0
    assert found.pop("original_mean") == pytest.approx(expected.pop("original_mean"), abs=1e-14 * scale)
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_the_traps():
    perfect = stats_of([1.0, 0.0], [1.0, -0.0])
    assert (perfect.num_exact, perfect.geomean_value_div_l1, perfect.snr_bits) == (2, 0, math.inf)
    assert stats_of(0.0, 0.5).num_zero_distorted == 1
    odd = stats_of([np.nan, np.inf, 1, 2], [np.nan, -np.inf, np.nan, 2.5])
    assert (odd.num_nonfinite, odd.num_nonfinite_mismatch, odd.l1.count, odd.sum_l1) == (3, 2, 1, 0.5)
    assert stats_of(np.full(70_000, 0.1), np.zeros(70_000)).original.kurtosis == 0


@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1e200])
def test_shape_does_not_depend_on_scale(scale):
    x = noisy_pair(500, np.float64)[0]
    assert stats_of(x * scale, x).original.kurtosis == pytest.approx(stats_of(x, x).original.kurtosis)


def test_errors_are_float32_unless_a_side_is_wider():
    big, small = np.float32(1e8), np.float32(1)
    assert (stats_of(big, small).sum_l1, stats_of(big, np.float64(small)).sum_l1) == (1e8, 1e8 - 1)


@given(st.lists(st.floats(-1e15, 1e15), max_size=40), st.integers(0, 40))
def test_cascaded_sum_has_twice_the_precision(terms, cut):
    total, rest = CascadedSum(), CascadedSum()
    functools.reduce(lambda _, term: total.update(term), terms[:cut], None)
    rest.update(np.array(terms[cut:]))
    total.merge(rest)
    exact, u = sum(map(Fraction, terms)), Fraction(1, 2**53)
    assert abs(Fraction(total.total) - exact) <= u * abs(exact) + (len(terms) * u) ** 2 * sum(
        abs(Fraction(t)) for t in terms
    )


def test_cascaded_sum_shows_its_correction():
    total = CascadedSum()
    total.update([1, 1e17, 1, -1e17])
    assert (total.total, total.error) == (2, 2)


def test_compare_command(project):
    x = np.linspace(-1, 1, 101, dtype=np.float32)
    for name, saved in {"a": x, "b": x.astype(DTYPES["bfloat16"]), "short": x[:5], "words": np.array(["a"])}.items():
        np.save(project.path / name, saved)
    assert "weighted_average_l1" in project.command("compare", "a.npy", "b.npy", "--json", "out.json")
    assert project.read_json("out.json")["statistics"]["sum_l1"] == stats_of(x, x.astype(DTYPES["bfloat16"])).sum_l1 > 0
    assert "shapes differ: [101] and [5]" in project.command("compare", "a.npy", "short.npy", status=2)
    assert "real numbers" in project.command("compare", "words.npy", "words.npy", status=2)
    assert "not a .npy file" in project.command("compare", "a.npy", "out.json", status=2)
