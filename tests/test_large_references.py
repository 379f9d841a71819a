"""The quick ways that references take on large inputs give what the plain definitions give."""

import tracemalloc

import numpy as np
import pytest

from opgauge_numpy import distance, matmul, metrics, search

METRICS = ["inner_product", "l1", "l2", "lp", "linf", "canberra", "bray_curtis", "jensen_shannon"]


def positive(*shape):
    return np.random.default_rng(shape).integers(0, 50, shape) / 7


def test_a_projection_finds_one_wrong_element_of_a_product():
    a, b = np.random.default_rng(0).standard_normal((2, 3, 70, 70))
    y = matmul.product(a, b)
    np.testing.assert_allclose(y, np.einsum("smk,skn->smn", a, b), atol=1e-12)
    assert matmul.is_product(y, a, b, (abs(a), abs(b)))
    for error in (1e-8, np.nan, np.inf):
        wrong = y.copy()
        wrong[2, 5, 69] += error
        assert not matmul.is_product(wrong, a, b, (abs(a), abs(b)))


def test_a_wrong_blas_is_not_believed():
    class Faulty(np.ndarray):
        def __matmul__(self, other):
            return np.asarray(self) @ other + 1e-6

    a = np.ones((64, 64))
    assert (matmul.product(a.view(Faulty), a) == 64).all()


@pytest.mark.parametrize("metric", METRICS)
def test_distances_by_any_route(metric, monkeypatch):
    queries = positive(9, 300)
    vectors = positive(60, 300)
    plain = metrics.measure(metric, queries[:, None], vectors[None], 2, 2.5)
    monkeypatch.setattr(distance, "_WORTH_SCIPY", 1)
    monkeypatch.setattr(metrics, "BLOCK", 128)
    found = distance.pairwise_distance(queries, vectors, metric=metric, p=2.5)
    np.testing.assert_allclose([found.value, found.slack], plain, rtol=1e-12)
    queries[0, 7] = np.nan
    assert np.isnan(distance.pairwise_distance(queries, vectors, metric=metric, p=2.5).value[0]).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("offset", [0, 1e7])
def test_shortlists_lose_no_neighbour(metric, offset):
    arguments = positive(20, 3) + offset, positive(3000, 3) + offset, 4, metric, 2.5
    quick = search._search_shortlists(*arguments)
    plain = search._search(*arguments)
    np.testing.assert_allclose([quick.distances], [plain.distances], rtol=1e-12)
    np.testing.assert_allclose([quick.ceilings], [plain.ceilings], rtol=1e-12)
    own = metrics.measure(metric, arguments[0][:, None], arguments[1][quick.indices], 2, 2.5)[0]
    np.testing.assert_allclose(own, quick.distances, rtol=1e-12)


def test_a_long_row_is_measured_in_parts():
    row = np.ones((1, 1 << 21))
    tracemalloc.start()
    distance.pairwise_distance(row, row, metric="jensen_shannon")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < row.nbytes / 2
