"""Times iree-cpu against the peers on fresh random shapes: a check that nothing was tuned to the specs' own."""

import functools
import json
import math
import random
import statistics
import sys
import tempfile
from pathlib import Path

import against_peers

METRICS = ("inner_product", "l2", "l1", "linf", "lp", "canberra", "bray_curtis", "jensen_shannon")


def draw_size(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_dtype(rng):
    return rng.choice(["float32", "float32", "float16", "bfloat16"])


def workloads(rng):
    size = functools.partial(draw_size, rng)
    dtype = functools.partial(draw_dtype, rng)

    def matrix(narrowest=3):
        n = size(narrowest, 2**20)
        return [max(size(2**14, 2**22) // n, 1), n]

    def search(most):
        metric, d = rng.choice(METRICS[:2] * 2 + METRICS), size(3, 4096)
        pairs = max(size(2**20, 2**28 if metric in METRICS[:3] else 2**24) // d, 1)
        m = size(1, min(pairs, 4096))
        return {"m": m, "n": min(pairs // m, most), "d": d, "metric": metric, "T": dtype(), "sample": {"m": 4}}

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


def attention(rng):
    kind = rng.choice(["prefill", "no_mask", "decode"])
    groups = rng.choice([1, 2, 4, 8])
    heads = groups * (1 if kind == "no_mask" else rng.randint(1, 8))
    tokens = draw_size(rng, 256, 8192) if kind == "decode" else draw_size(rng, 64, 3000 / math.sqrt(max(heads, 4)))
    return {
        "b": rng.choice([1, 1, 2]),
        "h": heads,
        "g": groups,
        "m": 1 if kind == "decode" else tokens,
        "n": tokens,
        "d": rng.choice([64, 80, 96, 128]),
        "causal": "top_left" if kind == "prefill" else "none",
        "T": draw_dtype(rng),
    }


def quantized_matmul(rng):
    rows = rng.choice([1, draw_size(rng, 2, 200)])
    return {
        "m": rows,
        "k": 256 * draw_size(rng, 2, 32),  # whole blocks in every format
        "n": 8 * draw_size(rng, 32, 512),  # as in models; ggml repacks only such weights
        "format": rng.choice(["q8_0", "q4_0", "q4_k", "q6_k"]),
        "T": "float32",
        "sample": {"n": 64} if rows == 1 else {"m": min(rows, 4)},
    }


def conv2d(rng):
    kind = rng.choice(["three_by_three", "pointwise", "depthwise"])
    side = draw_size(rng, 7, 112)
    channels, filters = (draw_size(rng, 16, min(7168 / side, 512)) for _ in range(2))
    taps = 1 if kind == "pointwise" else 3
    return {
        "x": [rng.choice([1, 1, 2]), channels, side, round(side * rng.uniform(0.75, 1.4))],
        "o": channels if kind == "depthwise" else filters,
        "groups": channels if kind == "depthwise" else 1,
        "kh": taps,
        "kw": taps,
        "padding": [taps // 2] * 4,
        "stride": [rng.choice([1, 1, 1, 2])] * 2,
        "T": "float32",
    }


def swiglu(rng):
    return {"gate": [draw_size(rng, 1, 256), draw_size(rng, 1024, 20000)], "T": draw_dtype(rng)}


def rope(rng):
    return {
        "x": [draw_size(rng, 1, 1024), draw_size(rng, 4, 64), rng.choice([64, 80, 96, 128])],
        "positions": {"indices": {"below": 8192}},
        "interleaved": rng.random() < 0.5,
        "T": draw_dtype(rng),
    }


LAYERS = (attention, quantized_matmul, conv2d, swiglu, rope)


def draw_sets(seed, count):
    """The workloads of each operation in each set."""
    rng = random.Random(seed)
    older = [workloads(rng) for _ in range(count)]
    rng = random.Random(seed)
    return {
        "older": {op: [draw[op] for draw in older] for op in older[0]},
        "layers": {layer.__name__: [layer(rng) for _ in range(count)] for layer in LAYERS},
    }


def time_operation(arguments, op, peers, drawn, options):
    """Gives the timings of every backend."""
    texts = [json.dumps(workload) for workload in drawn]
    print(*(f"{op}/own{i + 1}: {text}" for i, text in enumerate(texts)), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "timings.json")
        words = [word for text in texts for word in ("--workload", text)]
        against_peers.bench(arguments, peers, ["--op", op, *words, *options, "--json", str(report)])
        return json.loads(report.read_text())["timings"] if report.exists() else []


if __name__ == "__main__":
    parser = against_peers.parser(__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, help="shapes for each operation")
    parser.add_argument("--set", choices=["older", "layers"], help="by default, both")
    parser.add_argument("--op", action="append", help="only this operation; repeatable")
    parser.add_argument("--json", type=Path, help="write the timings of all operations here")
    arguments, options = parser.parse_known_args()
    if arguments.count < 1:
        parser.error("count must be at least 1")
    sets = draw_sets(arguments.seed, arguments.count)
    drawn = sets[arguments.set] if arguments.set else sets["older"] | sets["layers"]
    ops = arguments.op or [*drawn]
    if unknown := [op for op in ops if op not in drawn]:
        parser.error(f"no shapes are drawn for {', '.join(unknown)}")
    peers = against_peers.peers_of(ops)
    timings = [timing for op in ops for timing in time_operation(arguments, op, peers[op], drawn[op], options)]
    if arguments.json:
        arguments.json.write_text(json.dumps({"timings": timings}))
    ours = against_peers.our_backend(arguments)
    ratios = [timing["ratio"] for timing in timings if timing["backend"] == ours and timing["ratio"]]
    if not ratios:
        sys.exit(f"{ours} got no ratio")
    mean = f"{statistics.geometric_mean(ratios):.2f}x, the geometric mean of {len(ratios)}"
    print(f"In all: {mean} out of {len(ops) * arguments.count}; {sum(r < 0.9 for r in ratios)} are below 0.9x")
