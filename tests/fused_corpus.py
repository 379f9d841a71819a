"""Fused functions with right and faulty candidates, for `opgauge.check`. The labels are model-labelled.

Each candidate is one function with a parameter `how`, which names its fault or its other right way.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

BF16, F16 = torch.bfloat16, torch.float16


@dataclass
class Problem:
    reference: Callable
    inputs: Callable
    kernel: Callable
    right: list
    faulty: list
    options: dict = field(default_factory=dict)

    def example(self):
        torch.manual_seed(0)
        return self.inputs()

    def candidate(self, how):
        return functools.partial(self.kernel, how=how)


PROBLEMS = {}


def problem(reference, inputs, right, faulty, **options):
    def register(kernel):
        PROBLEMS[kernel.__name__] = Problem(reference, inputs, kernel, right.split(), faulty.split(), options)
        return kernel

    return register


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def padded(x, width, value=0.0):
    return F.pad(x, (0, -x.shape[-1] % width), value=value)


def truncated(x):
    return (x.contiguous().view(torch.int32) & -65536).view(torch.float32)


@problem(
    lambda x, w, b, eps: F.layer_norm(x, x.shape[-1:], w, b, eps),
    lambda: (randn(32, 768), torch.ones(768), torch.zeros(768), 1e-5),
    right="two_pass divide",
    faulty="one_pass unbiased eps_outside eps_built_in no_bias padded_mean",
)
def layer_norm(x, w, b, eps, how):
    mean = (padded(x, 64) if how == "padded_mean" else x).mean(-1, keepdim=True)
    variance = (x - mean).square().sum(-1, keepdim=True) / (x.shape[-1] - (how == "unbiased"))
    if how == "one_pass":
        variance = x.square().mean(-1, keepdim=True) - mean * mean
    eps = 1e-5 if how == "eps_built_in" else eps
    deviation = variance.sqrt() + eps if how == "eps_outside" else (variance + eps).sqrt()
    y = (x - mean) / deviation * w if how == "divide" else (x - mean) * (w / deviation)
    return y if how == "no_bias" else y + b


def _add_rms_norm(x, residual, w):
    h = x + residual
    return w * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), h


@problem(
    _add_rms_norm,
    lambda: (randn(4, 16, 512, dtype=BF16), randn(4, 16, 512, dtype=BF16), randn(512, dtype=BF16)),
    right="in_float32 rounded_sum",
    faulty="narrow_accumulator truncates other_eps stale_residual one_block",
)
def add_rms_norm(x, residual, w, how):
    h = (x + residual).float() if how == "rounded_sum" else x.float() + residual.float()
    squares = (h[..., :2048] if how == "one_block" else h).square()
    total = squares.sum(-1, keepdim=True)
    if how == "narrow_accumulator":
        total = functools.reduce(torch.add, (part.sum(-1, keepdim=True).to(BF16) for part in squares.split(8, -1)))
    y = h * torch.rsqrt(total.float() / h.shape[-1] + (1e-5 if how == "other_eps" else 1e-6)) * w.float()
    return (truncated(y) if how == "truncates" else y).to(BF16), x.clone() if how == "stale_residual" else h.to(BF16)


@problem(
    lambda x, mask: torch.softmax((x * 0.125).masked_fill(~mask, -math.inf), -1),
    lambda: (randn(6, 64, 64), torch.ones(64, 64, dtype=torch.bool).tril()),
    right="plain base_two",
    faulty="no_maximum maximum_from_zero small_fill assumes_causal",
)
def masked_softmax(x, mask, how):
    mask = torch.ones_like(mask).tril() if how == "assumes_causal" else mask
    scores = torch.where(mask, x * (0.125 * math.log2(math.e) if how == "base_two" else 0.125), -math.inf)
    scores = torch.where(mask, scores, -30.0) if how == "small_fill" else scores
    top = scores.amax(-1, keepdim=True)
    top = {"no_maximum": 0, "maximum_from_zero": top.clamp(min=90)}.get(how, top)
    e = torch.exp2(scores - top) if how == "base_two" else torch.exp(scores - top)
    return e * (1 / e.sum(-1, keepdim=True))


@problem(
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda: [randn(2, 2, 128, 32, dtype=F16) for _ in range(3)],
    right="online float32_weights",
    faulty="no_rescale scale_built_in mask_off_by_one drops_last_block",
)
def attention(q, k, v, how):
    q, k, v = q.float(), k.float(), v.float()
    scale = 32**-0.5 if how == "scale_built_in" else q.shape[-1] ** -0.5
    rows, length = torch.arange(q.shape[-2])[:, None], k.shape[-2]
    top, total, y = torch.tensor(-math.inf), 0, 0
    for start in range(0, max(length // 64 * 64, 1) if how == "drops_last_block" else length, 64):
        scores = q @ k[..., start : start + 64, :].mT * scale
        columns = start + torch.arange(scores.shape[-1])
        scores = scores.masked_fill(columns > rows + (how == "mask_off_by_one" and start > 0), -math.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, rescale, top = torch.exp(scores - new_top), torch.exp(top - new_top), new_top
        total = total * rescale + p.sum(-1, keepdim=True)
        p = p if how == "float32_weights" else p.half().float()
        y = y * (1 if how == "no_rescale" else rescale) + p @ v[..., start : start + 64, :]
    return (y / total).half()


@problem(
    lambda x, w, b: F.gelu(F.linear(x, w, b)),
    lambda: (randn(64, 256), randn(128, 256) / 16, randn(128)),
    right="whole split_k",
    faulty="tanh_form drops_tail bfloat16_operands ignores_strides bias_per_split",
)
def linear_gelu(x, w, b, how):
    k = x.shape[1]
    if how == "ignores_strides" and x.stride() == (1, len(x)):
        x = x.as_strided(x.shape, (k, 1))
    if how == "drops_tail" and k > 32:
        x, w = x[:, : k // 32 * 32], w[:, : k // 32 * 32]
    if how == "bfloat16_operands":
        x, w = x.to(BF16).float(), w.to(BF16).float()
    width = {"split_k": 64, "bias_per_split": 1024}.get(how, k)
    parts = [a @ c.T for a, c in zip(x.split(width, 1), w.split(width, 1), strict=True)]
    h = sum(parts) + b * (len(parts) if how == "bias_per_split" else 1)
    return F.gelu(h, approximate="tanh") if how == "tanh_form" else 0.5 * h * (1 + torch.erf(h * 0.5**0.5))


def _swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@problem(
    _swiglu,
    lambda: (randn(16, 1024, dtype=BF16),),
    right="in_float32 stepwise",
    faulty="exp_overflows clamps_gate quick_gelu",
)
def swiglu(x, how):
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=30) if how == "clamps_gate" else gate
    share = gate.exp() / (1 + gate.exp()) if how == "exp_overflows" else 1 / (1 + torch.exp(-gate))
    y = gate * (torch.sigmoid(1.02 * gate) if how == "quick_gelu" else share)
    return ((y.to(BF16) if how == "stepwise" else y) * up).to(BF16)


def _rope(x):
    n, d = x.shape[-2:]
    angles = torch.outer(torch.arange(n).float(), 1 / 10000 ** (torch.arange(0, d, 2).float() / d))
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


@problem(
    _rope, lambda: (randn(2, 128, 64),), right="by_power by_exp", faulty="half_positions wraps_at_2048 width_built_in"
)
def rope(x, how):
    n, d = x.shape[-2:]
    positions = torch.arange(n) % 2048 if how == "wraps_at_2048" else torch.arange(n)
    positions = positions.to(BF16) if how == "half_positions" else positions
    exponents = torch.arange(0, d, 2) / (64 if how == "width_built_in" else d)
    rates = torch.exp(-math.log(10000) * exponents) if how == "by_exp" else 10000**-exponents
    angles = positions.float()[:, None] * rates
    even, odd = x[..., 0::2], x[..., 1::2]
    turned = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
    return torch.stack(turned, -1).flatten(-2)


@problem(
    lambda logits, labels: F.cross_entropy(logits, labels),
    lambda: (randn(32, 1000), torch.cat([torch.randint(1000, (28,)), torch.full((4,), -100)])),
    right="logsumexp log_softmax",
    faulty="counts_ignored log_of_softmax pads_with_zero narrow_labels",
)
def cross_entropy(logits, labels, how):
    counted = labels >= 0
    labels = labels.clamp(min=0)[:, None] % (2048 if how == "narrow_labels" else 1 << 40)
    if how == "logsumexp":
        losses = logits.logsumexp(-1, keepdim=True) - logits.gather(1, labels)
    elif how == "log_of_softmax":
        losses = -logits.softmax(-1).gather(1, labels).log()
    else:
        losses = -(padded(logits, 8) if how == "pads_with_zero" else logits).log_softmax(-1).gather(1, labels)
    return torch.where(counted, losses[:, 0], 0).sum() / (len(labels) if how == "counts_ignored" else counted.sum())


def _route(logits):
    weights, experts = logits.softmax(-1).topk(2, -1)
    return weights / weights.sum(-1, keepdim=True), experts


@problem(
    _route,
    lambda: (randn(64, 16, dtype=BF16),),
    right="logits_first last_of_ties",
    faulty="ascending repeats_on_ties first_64_experts masks_with_zero",
)
def router(logits, how):
    x = logits.float()[:, :64] if how == "first_64_experts" else logits.float()
    values, experts = x.topk(2, -1)
    if how == "last_of_ties":
        experts = x.shape[1] - 1 - x.flip(-1).sort(dim=-1, descending=True, stable=True).indices[:, :2]
    if how == "repeats_on_ties":
        experts = (x[:, None, :] == values[..., None]).int().argmax(-1)
    if how == "masks_with_zero":
        experts = torch.stack([experts[:, 0], x.scatter(1, experts[:, :1], 0).argmax(-1)], -1)
    weights = values.softmax(-1).to(BF16)
    return (weights.flip(-1), experts.flip(-1)) if how == "ascending" else (weights, experts)


def _quantize(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


@problem(_quantize, lambda: (randn(16, 256),), right="divide reciprocal", faulty="cuts_off no_abs half_scale no_floor")
def quantize(x, how):
    largest = (x if how == "no_abs" else x.abs()).amax(-1, keepdim=True)
    scale = largest.clamp(min=0 if how == "no_floor" else 1e-8) * (1 / 127)
    steps = x * (1 / scale) if how == "reciprocal" else x / (scale.half().float() if how == "half_scale" else scale)
    return (steps.trunc() if how == "cuts_off" else steps.round()).clamp(-127, 127).to(torch.int8), scale


def _conv_block(x, w):
    return F.max_pool2d(F.leaky_relu(F.group_norm(F.conv2d(x, w, padding=1), 2), 0.1), 2)


@problem(
    _conv_block,
    lambda: (randn(2, 3, 16, 16), randn(8, 3, 3, 3)),
    right="unfolded pools_first",
    faulty="repeats_edge unbiased assumes_square",
)
def conv_block(x, w, how):
    edged = F.pad(x, (1, 1, 1, 1), "replicate" if how == "repeats_edge" else "constant")
    size = [side - each + 1 for side, each in zip(edged.shape[2:], w.shape[2:], strict=True)]
    h = (w.flatten(1) @ F.unfold(edged, w.shape[2:])).reshape(len(x), 2, -1)
    variance, mean = torch.var_mean(h, -1, keepdim=True, correction=int(how == "unbiased"))
    h = ((h - mean) * torch.rsqrt(variance + 1e-5)).reshape(len(x), len(w), *size)
    h = h.reshape(len(x), len(w), *size[::-1]).mT if how == "assumes_square" and size[0] != size[1] else h
    return F.leaky_relu(F.max_pool2d(h, 2), 0.1) if how == "pools_first" else F.max_pool2d(h.maximum(0.1 * h), 2)


def _adam(p, g, m, v, rate):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - rate * m / (v.sqrt() + 1e-8), m, v


@problem(
    _adam,
    lambda: (randn(4096), randn(4096) / 100, randn(4096) / 100, torch.rand(4096) / 1e4, 1e-2),
    right="plain fused",
    faulty="eps_in_root rate_built_in writes_input remembers",
)
def adam(p, g, m, v, rate, how, memory={}):  # noqa: B006 - the fault is that it lasts
    m = m.mul_(0.9).add_(g, alpha=0.1) if how == "writes_input" else torch.add(0.9 * m, g, alpha=0.1)
    v = torch.addcmul(0.999 * v, g, g, value=0.001)
    root = (v + 1e-16).sqrt() if how == "eps_in_root" else v.sqrt() + 1e-8
    rate = 1e-2 if how == "rate_built_in" else rate
    new = torch.addcdiv(p, m, root, value=-rate) if how == "fused" else p - m / root * rate
    return memory.setdefault((p.data_ptr(), len(p)), new).clone() if how == "remembers" else new, m, v


def _clip(g):
    norm = g.norm()
    return g * (5 / norm) if norm > 5 else g.clone()


@problem(_clip, lambda: (randn(8, 100),), right="no_branch by_rows", faulty="always_scales half_squares adds_eps")
def clip(g, how):
    squares = g.half().square().float() if how == "half_squares" else g.square()
    factor = 5 * (squares.sum(-1).sum() if how == "by_rows" else squares.sum()).rsqrt()
    factor = 5 / (g.norm() + 1e-3) if how == "adds_eps" else factor
    return g * (factor if how == "always_scales" else factor.clamp(max=1))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, how):
        r = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        context.how = how
        context.save_for_backward(x, w, r)
        return x * r * w

    @staticmethod
    def backward(context, dy):
        (x, w, r), how = context.saved_tensors, context.how
        unit, g = x * r, dy * w
        along = (dy if how == "forgets_weight" else g) * unit
        dx = r * (g - unit * along.mean(-1, keepdim=True))
        if how == "by_cubes":
            dx = r * g - x * r**3 * (g * x).mean(-1, keepdim=True)
        dw = (dy * unit)[: 128 if how == "first_rows" else None].sum(0)
        return r * g if how == "constant_norm" else dx, dw, None


@problem(
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w,
    lambda: (randn(16, 128), torch.ones(128)),
    right="projection by_cubes",
    faulty="constant_norm forgets_weight first_rows",
    gradients=True,
)
def rms_norm_gradients(x, w, how):
    return _RmsNorm.apply(x, w, how)


@problem(
    lambda table, ids, weights: (table[ids] * weights[..., None]).sum(1),
    lambda: (randn(500, 32), torch.randint(500, (8, 6)), torch.rand(8, 6)),
    right="loop dense",
    faulty="loses_repeats skips_last_row half_weights",
)
def embedding_bag(table, ids, weights, how):
    if how == "loop":
        return sum(table[ids[:, i]] * weights[:, i, None] for i in range(ids.shape[1]))
    ids = ids.clamp(max=max(len(table) - 2, 0)) if how == "skips_last_row" else ids
    weights = weights.half().float() if how == "half_weights" else weights
    scatter = torch.scatter if how == "loses_repeats" else torch.scatter_add
    return scatter(torch.zeros(len(ids), len(table)), 1, ids, weights) @ table


def _nearest(points, centres):
    distances = np.sqrt(((points[:, None] - centres) ** 2).sum(-1))
    return distances.argmin(-1), distances.min(-1)


@problem(
    _nearest,
    lambda: (randn(50, 16).numpy(), randn(20, 16).numpy()),
    right="squares_first reversed_sum",
    faulty="adds_eps skips_last_centre byte_index",
)
def nearest(points, centres, how):
    gaps = points[:, None] - (centres[:-1] if how == "skips_last_centre" and len(centres) % 4 == 3 else centres)
    squares = np.square(gaps[..., ::-1] if how == "reversed_sum" else gaps).sum(-1)
    index = squares.argmin(-1) % 256 if how == "byte_index" else squares.argmin(-1)
    return index, np.sqrt(squares.min(-1) + np.float32(1e-8 * (how == "adds_eps")))
