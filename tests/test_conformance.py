"""Our own backends, through the pytest plugin."""

import pytest


@pytest.mark.opgauge(backend=["numpy", "iree-cpu"])
def test_default_suite(opgauge_case):
    assert opgauge_case.run().status == "pass", opgauge_case.run().reason


@pytest.mark.opgauge(backend=["numpy", "iree-cpu"], suite="extreme")
def test_extreme_suite(opgauge_case):
    assert not opgauge_case.check().expected, "this known limit is gone, and should come off the list"
