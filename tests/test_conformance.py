"""Our own backends, through the pytest plugin."""

import pytest

from support import COSTLY_GROUPS, FEWER_LAYERS, conforms

# Each dtype is another program to compile, and those with tiles take longest.
LEFT_OUT = f"{COSTLY_GROUPS} or /bfloat16 or (/float16 and (attention/ or conv2d/ or knn/ or pairwise_distance/))"


# The rest of the default suite, and the references, run in test_installs.py.
@pytest.mark.opgauge(backend="iree-cpu", k=f"not ({LEFT_OUT}) and {FEWER_LAYERS}")
def test_default_suite(opgauge_case):
    result = opgauge_case.run()
    assert conforms(result.case, result.status), result.reason


@pytest.mark.opgauge(backend=["numpy", "iree-cpu"], suite="extreme")
def test_extreme_suite(opgauge_case):
    assert not opgauge_case.check().expected, "this known limit is gone, and should come off the list"
