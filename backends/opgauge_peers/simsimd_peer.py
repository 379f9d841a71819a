"""SimSIMD's distances."""

import functools
import os

import numpy as np
import simsimd

from opgauge import Array, Backend, cpu_count
from opgauge_peers.bound import BoundBackend, BoundCall, dense

_METRICS = {"inner_product": "dot", "l2": "sqeuclidean", "jensen_shannon": "jensenshannon"}


def pairwise_distance(queries: Array, vectors: Array, distances: Array, *, metric: str) -> BoundCall:
    # Python's buffers have no bfloat16, so those go as bits with the name of their type.
    operands = [x.view(np.uint16) if x.dtype.name == "bfloat16" else x for x in (queries, vectors)]
    options = {"dtype": queries.dtype.name, "out": distances, "threads": cpu_count()}
    run = functools.partial(simsimd.cdist, *operands, _METRICS[metric], **options)
    # Its Jensen-Shannon distance is the root of our divergence.
    return BoundCall(run, (lambda: np.square(distances)) if metric == "jensen_shannon" else None)


def make_backend(device: str) -> Backend:
    # SimSIMD's own switch is a function, which whoever starts a benchmark can't call in this process.
    for capability in os.environ.get("OPGAUGE_SIMSIMD_DISABLE", "").split():
        simsimd.disable_capability(capability)
    # With AVX-512, each difference of bfloat16 values is cut to that type.
    contracts = [dense("metric == 'l2' and T == 'bfloat16'", precision="half"), dense(f"metric in {[*_METRICS]}")]
    return BoundBackend(f"SimSIMD {simsimd.__version__}", {"pairwise_distance": (pairwise_distance, contracts)})
