"""Our own backends, through the pytest plugin."""

import pytest

from support import COSTLY_GROUPS, statuses


@pytest.mark.opgauge(backend=["numpy", "iree-cpu"], k=f"not ({COSTLY_GROUPS})")
def test_default_suite(opgauge_case):
    result = opgauge_case.run()
    # Between nearly equal vectors, the terms of Jensen-Shannon cancel to less than their own rounding errors.
    proves_nothing = "data:offset/metric:jensen_shannon" in result.case and result.backend == "iree-cpu"
    assert result.status == ("inconclusive" if proves_nothing else "pass"), result.reason


@pytest.mark.slow
def test_the_costly_groups_of_the_default_suite(project):
    assert statuses(project.run("-b", "iree-cpu", "-k", COSTLY_GROUPS)).keys() == {"pass"}


@pytest.mark.opgauge(backend=["numpy", "iree-cpu"], suite="extreme")
def test_extreme_suite(opgauge_case):
    assert not opgauge_case.check().expected, "this known limit is gone, and should come off the list"
