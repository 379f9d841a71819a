"""Correct kernels that round differently from one another. The default suite must pass every one."""

import math

import numpy as np
import parts
from parts import F32


def layer_norm__serial(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, lambda x: parts.two_pass(x, parts.serial))


def layer_norm__lanes_and_folded(x, scale, bias, *, epsilon):
    """y = x·a + b, with the mean folded into b."""
    mean, variance = map(np.asarray, parts.two_pass(x.astype(F32), parts.lane_sums))
    a = (1 / np.sqrt(variance + F32(epsilon)))[..., None] * (F32(1) if scale is None else scale.astype(F32))
    b = (F32(0) if bias is None else bias.astype(F32)) - mean[..., None] * a
    return (x.astype(F32) * a + b).astype(x.dtype), mean, variance


def layer_norm__welford(x, scale, bias, *, epsilon):
    def moments(x):
        """Welford's update serially; on very long rows, in lanes that Chan's formula then merges."""
        n = x.shape[-1]
        lanes = 1 if n < 5000 else -(-n // 64)
        mean, m2, count = (np.zeros((*x.shape[:-1], lanes), F32) for _ in range(3))
        for start in range(0, n, lanes):
            step = x[..., start : start + lanes]
            live = np.s_[..., : step.shape[-1]]
            count[live] += 1
            delta = step - mean[live]
            mean[live] += delta / count[live]
            m2[live] += delta * (step - mean[live])
        while lanes > 1:
            a, b = np.s_[..., : lanes // 2], np.s_[..., lanes - lanes // 2 : lanes]
            delta, both = mean[b] - mean[a], count[a] + count[b]
            m2[a] += m2[b] + delta * delta * (count[a] * count[b] / both)
            mean[a] += delta * (count[b] / both)
            count[a], lanes = both, lanes - lanes // 2
        return mean[..., 0], m2[..., 0] / F32(n)

    return parts.layer_norm(x, scale, bias, epsilon, moments)


def layer_norm__float64_inside(x, scale, bias, *, epsilon, out):
    for array, value in zip(out, parts.layer_norm(x, scale, bias, epsilon, work=np.float64), strict=True):
        array[...] = value


def l2_normalize__serial(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, parts.serial)


def l2_normalize__reciprocal(x, *, axis, epsilon):
    return parts.l2_normalize(
        x, axis, epsilon, parts.lane_sums, divide=lambda x, s: x * (1 / np.sqrt(s + F32(epsilon)))
    )


def l2_normalize__order_varies(x, *, axis, epsilon):
    """As with atomic additions, no two calls need agree."""
    return parts.l2_normalize(
        x, axis, epsilon, lambda terms: parts.serial(np.random.default_rng().permuted(terms, axis=-1))
    )


def pairwise_distance__serial(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, parts.serial)


def pairwise_distance__lanes(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, parts.lane_sums)


def pairwise_distance__float64_inside(queries, vectors, *, metric, p=None):
    if metric == "l2":  # products of float32 values are exact in float64, and the differences are taken first
        return parts.distances(queries, vectors, metric, work=np.float64, l2=lambda a, b, p, _: np.vecdot(a - b, a - b))
    return parts.distances(queries, vectors, metric, p, work=np.float64)


def pairwise_distance__rough_log(queries, vectors, *, metric, p=None):
    """A GPU's logarithm, with an absolute error of up to 2^−21, and the form with one logarithm a pair."""

    def log(x):
        noise = (x.view(np.uint32) * np.uint32(2654435761)).view(np.int32).astype(F32) * F32(2.0**-52)
        return np.where(x == 0, 0, np.log(x) + noise)

    def jensen_shannon(a, b, p, total):
        return total(a * log(a) + b * log(b) - (a + b) * log((a + b) / 2)) / 2

    def lp(a, b, p, total):
        return total(np.where(a == b, 0, np.exp(F32(p) * log(abs(a - b)))))

    return parts.distances(queries, vectors, metric, p, parts.backwards, jensen_shannon=jensen_shannon, lp=lp)


def pairwise_distance__separate_sums(queries, vectors, *, metric, p=None):
    """Jensen-Shannon from each vector's own entropy. It has no other metric."""
    if metric != "jensen_shannon":
        raise NotImplementedError(metric)

    def jensen_shannon(a, b, p, total):
        own = [total(parts.x_log_ratio(x, F32(1))) for x in (a, b)]
        return (own[0] + own[1] - total(parts.x_log_ratio(a + b, F32(2)))) / 2

    return parts.distances(queries, vectors, metric, p, parts.serial, jensen_shannon=jensen_shannon)


def knn__first_of_ties(queries, vectors, *, k, metric, p=None):
    return parts.select(parts.distances(queries, vectors, metric, p, parts.serial), k, metric)


def knn__last_of_ties(queries, vectors, *, k, metric, p=None):
    def order(keys):
        return keys.shape[1] - 1 - parts.stable_order(keys[:, ::-1])

    return parts.select(parts.distances(queries, vectors, metric, p), k, metric, order)


def knn__tiled(queries, vectors, *, k, metric, p=None):
    return parts.tiled_search(parts.distances(queries, vectors, metric, p, parts.lane_sums), k, metric, 1000)


def knn__chosen_in_float64(queries, vectors, *, k, metric, p=None):
    """The order comes from one arithmetic and the distances from another, so they may not quite ascend."""
    exact = parts.distances(queries, vectors, metric, p, work=np.float64)
    scores = parts.distances(queries, vectors, metric, p, parts.backwards)
    return parts.select(scores, k, metric, lambda _: parts.stable_order(-exact if metric == "inner_product" else exact))


def two_sum__knuth(a, b):
    return parts.knuth(a, b)


def two_sum__ordered(a, b):
    large, small = np.where(abs(a) < abs(b), b, a), np.where(abs(a) < abs(b), a, b)
    return large + small, (large - (large + small)) + small


def compensated_sum__serial(x):
    return np.add(*parts.sum2_parts(x))


def compensated_sum__lanes(x):
    sums, errors = parts.sum2_parts(parts.in_lanes(x, 8))
    total, error = parts.sum2_parts(sums)
    return total + (error + parts.pairwise(errors))


def compensated_sum__wider_inside(x):
    if x.dtype == F32:
        return x.sum(-1, dtype=np.float64).astype(F32)
    return np.array([math.fsum(row) for row in x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).tolist()]).reshape(
        x.shape[:-1]
    )


def pack_uint32__shifts(x):
    return parts.pack(x)


def dequantize__float32_steps(packed, **attributes):
    return parts.dequantize(packed, **attributes)


def sigmoid_qu8__float32(x, *, out, **q):
    out[...] = parts.sigmoid_table(x, q)[x]


def sigmoid_qu8__tanh(x, **q):
    if q["output_scale"] != 1 / 256 or q["output_zero_point"]:
        raise NotImplementedError("only the usual output scale")
    return parts.sigmoid_table(x, q, lambda real: 0.5 + 0.5 * np.tanh(real / 2))[x]


def leaky_relu_qu8__reciprocal(x, **q):
    return parts.leaky_table(x, q)[x]


def leaky_relu_qu8__division(x, **q):
    return parts.leaky_table(x, q, divide=True)[x]


def leaky_relu_qu8__float64_inside(x, **q):
    return parts.leaky_table(x, q, work=np.float64, divide=True)[x]


def rms_norm__serial(x, scale, *, epsilon):
    return parts.rms_norm(x, scale, epsilon, parts.serial)


def rms_norm__rounded_before_the_scale(x, scale, *, epsilon):
    return parts.rms_norm(x, np.ones_like(scale), epsilon, parts.lane_sums) * scale


def matmul__serial(a, b):
    return parts.matmul_in_blocks(a, b, 1 if a.shape[-1] < 5000 else 64)


def matmul__split_depth(a, b):
    return parts.matmul_in_blocks(a, b, 256)


def softmax__serial(x, *, axis):
    return parts.along(lambda rows: parts.normalized(np.exp(parts.shifted(rows)), parts.serial), x, axis)


def softmax__online_in_base_2(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows)
        return np.exp2(shifted * F32(1.44269504)) * (1 / total)

    return parts.along(formula, x, axis)


def log_softmax__serial(x, *, axis):
    def formula(rows):
        shifted = parts.shifted(rows)
        return shifted - np.log(parts.serial(np.exp(shifted)))[..., None]

    return parts.along(formula, x, axis)


def log_softmax__online(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows)
        return shifted - np.log2(total) * F32(0.69314718)

    return parts.along(formula, x, axis)


def exp__polynomial(x):
    return parts.in_float32(parts.exp_by_polynomial, x)


def exp__in_base_2(x):
    """As a GPU's fast path has it."""
    return parts.in_float32(lambda x: np.exp2(x * F32(1.44269504)), x)


def tanh__from_expm1(x):
    def formula(x):
        below_one = np.expm1(-2 * np.abs(x))
        return np.copysign(below_one / (below_one + 2), x)

    return parts.in_float32(formula, x)


def sigmoid__reciprocal(x):
    return parts.in_float32(lambda x: 1 / (1 + np.exp(-x)), x)


def silu__quotient(x):
    return parts.in_float32(lambda x: x / (1 + np.exp(-x)), x)


def gelu__erfc(x, *, approximate):
    return parts.gelu(x, approximate)
