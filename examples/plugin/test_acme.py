import pytest


@pytest.mark.opgauge(backend="acme")
def test_conforms(opgauge_case):
    opgauge_case.check()
