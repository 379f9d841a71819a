"""Times iree-cpu against the peers on fresh random shapes: a check that nothing was tuned to the specs' own.

Usage: python scripts/random_shapes.py SEED COUNT [options for opgauge bench]
"""

import itertools
import json
import math
import random
import subprocess
import sys

PEERS = ("torch", "faiss", "jax", "xnnpack", "plain-numpy")
METRICS = ("inner_product", "l2", "l1", "linf", "lp", "canberra", "bray_curtis", "jensen_shannon")


def workloads(rng):
    def size(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def matrix(narrowest=3):
        n = size(narrowest, 2**20)
        return [max(size(2**14, 2**22) // n, 1), n]

    def search(most):
        metric, d = rng.choice(METRICS[:2] * 2 + METRICS), size(3, 4096)
        pairs = max(size(2**20, 2**28 if metric in METRICS[:3] else 2**24) // d, 1)
        m = size(1, min(pairs, 4096))
        return {"m": m, "n": min(pairs // m, most), "d": d, "metric": metric, "T": dtype(), "sample": {"m": 4}}

    def dtype():
        return rng.choice(["float32", "float32", "float16", "bfloat16"])

    rows, n = matrix(8)
    inner = size(2, n // 2)
    gaps = rng.choice([{}, {"gaps": {"x": size(1, 99), "y": size(1, 99)}}])
    return {
        "layer_norm": {"x": matrix(), "T": dtype()},
        "l2_normalize": {"x": rng.choice([[rows, n], [rows, n // inner, inner]]), "T": dtype()},
        "pairwise_distance": search(2**12 * 5),
        "knn": search(2**18) | {"k": size(1, 1024)},
        "sigmoid_qu8": {"x": matrix()} | gaps,
        "leaky_relu_qu8": {"x": matrix()} | gaps,
        "dequantize": {"packed": matrix(), "bits": rng.choice([8, 16]), "transpose_output": rng.random() < 0.5},
        "pack_uint32": {"x": matrix(), "T": rng.choice(["uint8", "int16"])},
        "two_sum": {"a": matrix(), "T": rng.choice(["float32", "float64"])},
        "compensated_sum": {"x": matrix(), "T": "float32"},
        "matmul": {name: size(1, 2048) for name in "mkn"} | {"T": "float32", "sample": {"m": 4}},
        "rms_norm": {"x": matrix(), "T": dtype()},
        **{op: {"x": matrix(), "T": dtype()} for op in ("softmax", "log_softmax", "exp", "tanh", "sigmoid", "silu")},
        "gelu": {"x": matrix(), "T": dtype(), "approximate": rng.choice(["none", "tanh"])},
    }


if __name__ == "__main__":
    seed, count, *options = sys.argv[1:]
    rng = random.Random(int(seed))
    draws = [workloads(rng) for _ in range(int(count))]
    named = [value for name, value in itertools.pairwise(options) if name == "--op"]
    options = [word for word in options if word not in ("--op", *named)]
    for op in named or draws[0]:
        own = [json.dumps(draw[op]) for draw in draws]
        print(*(f"{op}/own{i + 1}: {text}" for i, text in enumerate(own)), sep="\n", flush=True)
        words = [word for name in ("iree-cpu", *PEERS) for word in ("--backend", name)]
        words += [word for text in own for word in ("--workload", text)]
        subprocess.run(
            [sys.executable, "-m", "opgauge", "bench", "--op", op, "--as-called", "iree-cpu", *words, *options]
        )
