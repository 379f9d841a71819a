"""asv's history of iree-cpu: time, peak memory and accuracy on every spec's benchmark workloads."""

import opgauge

globals().update(opgauge.asv_suite(backends=["iree-cpu"]))
