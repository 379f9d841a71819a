"""PyTorch's steps in the model's arithmetic. Most are handed to the rules of the traced NumPy array."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from opgauge.dtypes import DTYPES, Array
from opgauge.rounding import products, sums  # noqa: F401 - it fills the table of rules
from opgauge.rounding.arithmetic import Arithmetic, Sum
from opgauge.rounding.ranking import pushed_together
from opgauge.rounding.traced import Traced, plain


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BRING_NUMBERS = _names(
    "fill masked_fill index_fill constant_pad_nd clamp clamp_min clamp_max hardtanh threshold scatter"
)
# These only move, choose or describe values.
_MOVES = BRING_NUMBERS | _names(
    "clone copy _to_copy cat stack where relu abs neg amax amin aminmax max min maximum minimum fmax fmin index gather "
    "embedding index_select take masked_select masked_scatter index_put index_copy flip roll rot90 repeat tril triu "
    "full full_like new_full zeros zeros_like new_zeros zero ones ones_like new_ones eye scalar_tensor slice_scatter "
    "select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward diagonal_backward diag_embed "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d pixel_shuffle pixel_unshuffle channel_shuffle copysign "
    "nan_to_num median nanmedian kthvalue mode cummax cummin complex block_diag _local_scalar_dense"
)
# These are exact too, but a rounding before them can change their result by a whole step.
_WHOLE_NUMBERS = _names("floor ceil trunc round frac fmod remainder floor_divide")
_DECISIONS = _names(
    "eq ne lt le gt ge sign sgn signbit heaviside isnan isinf isposinf isneginf logical_and logical_or logical_not "
    "logical_xor any all threshold_backward hardtanh_backward nextafter frexp bucketize searchsorted histc"
)
# These have sums or differences inside them, so they run as the steps that PyTorch defines them by.
_COMPOSITES = _names(
    "_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm "
    "native_layer_norm_backward native_group_norm native_group_norm_backward native_batch_norm "
    "_native_batch_norm_legit _batch_norm_with_update _batch_norm_no_update "
    "_native_batch_norm_legit_no_training native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward addr "
    "linalg_vector_norm logsumexp gelu gelu_backward silu silu_backward mish mish_backward softplus softplus_backward "
    "elu celu elu_backward hardswish hardswish_backward hardsigmoid log_sigmoid_forward log_sigmoid_backward glu "
    "glu_backward tanh_backward sigmoid_backward lerp addcmul addcdiv mse_loss mse_loss_backward smooth_l1_loss "
    "huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss nll_loss_forward "
    "nll_loss2d_forward _euclidean_dist logaddexp logaddexp2 logit linalg_cross grid_sampler_2d upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d mkldnn_rnn_layer nansum"
)
_BLANKS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_PRODUCTS = _names("mm bmm mv dot convolution convolution_backward")
_WITH_BIAS = {"addmm": torch.mm, "addmv": torch.mv, "baddbmm": torch.bmm}
_DEFINED_BY_OTHERS = torch._C.DispatchKey.CompositeImplicitAutograd
_PRODUCT_SPEED = 48  # multiply-adds in the time that an elementwise step takes for one element


@dataclass(frozen=True)
class Kind:
    """What is known of an operator before it runs."""

    name: str  # without the underscore of a step in place
    shares_memory: bool
    is_in_place: bool
    is_move: bool
    is_blank: bool
    is_random: bool
    decomposition: Callable[..., Any] | None


@functools.cache
def kind_of(op: Any) -> Kind:
    full_name = op.overloadpacket.__name__
    is_in_place = full_name.endswith("_") and not full_name.endswith("__")
    name = full_name.removesuffix("_") if is_in_place else full_name
    decomposition = decomposition_table.get(op) if full_name in _COMPOSITES and op._overloadname != "out" else None
    if full_name in _WITH_BIAS and op._overloadname == "default":
        decomposition = functools.partial(_product_then_bias, _WITH_BIAS[name])
    if op._overloadname == "default":
        decomposition = {"_grouped_mm": _product_by_groups, "_log_softmax": _log_softmax}.get(name, decomposition)
    # Autograd has usually split these up already, but not inside a decomposition. `to` is one, and only may be a view.
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    if (
        not decomposition
        and is_dispatched
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _DEFINED_BY_OTHERS)
    ):
        decomposition = functools.partial(op._op_dk, _DEFINED_BY_OTHERS)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return Kind(
        name=name,
        shares_memory=is_view and not decomposition,
        is_in_place=is_in_place,
        is_move=name in _MOVES or name.endswith("_copy"),
        is_blank=name in _BLANKS,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        decomposition=decomposition,
    )


def _product_then_bias(multiply: Any, bias: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    """A kernel may well store the product before it adds to it."""
    product = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return torch.add(product, bias, alpha=beta) if beta else product


def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    """A kernel may take x − (top + log Σ). That rounds at the size of x, and its error doesn't reach the sum.

    So the difference is taken twice here. The noise of a single one would cancel between the two terms.
    """
    if not x.numel():
        return NotImplemented
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    top = wide.amax(dim, keepdim=True)
    y = (wide - top) - (wide - top).exp().sum(dim, keepdim=True).log()
    return y if half_to_float else y.to(x.dtype)


def _product_by_groups(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The product of a mixture of experts, which PyTorch lacks in float64. Each group ends at its entry of `offs`."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return torch.bmm(a, b)
    groups = [*itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()]))]
    if a.ndim == b.ndim:
        return torch.stack([torch.mm(a[:, group], b[group]) for group in groups])
    if a.ndim == 3:
        return _product_by_groups(b.mT, a.mT, offs).mT
    y = a.new_zeros(len(a), b.shape[-1])
    for group, weights in zip(groups, b, strict=True):
        y[group] = torch.mm(a[group], weights)
    return y


def is_real_or_complex(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def only_moves(sources: Sequence[Any], results: Sequence[Any]) -> bool:
    """A conversion to a wider type, to 8 bits or to integers reads the rounded value, as a choice of indices does."""
    if not all(map(is_real_or_complex, results)):
        return False
    pairs = [(source.itemsize, result.itemsize) for source in sources for result in results]
    return all(before == after or before > after > 1 for before, after in pairs)


def work_of(kind: Kind, sources: Sequence[Any], results: Sequence[Any]) -> float:
    sizes = [tensor.numel() for tensor in (*sources, *results)]
    if kind.name not in _PRODUCTS:
        return float(max(sizes))
    terms = sources[0].shape[-1] if len(kind.name) <= 3 else 4 * math.prod(sources[1].shape[1:])
    return float(sum(sizes) + results[0].numel() * terms / _PRODUCT_SPEED)


def tensors_in(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(part)


def map_tensors(item: Any, change: Callable[[Any], Any]) -> Any:
    """The same arguments with other tensors. A float type or a device among them becomes that of the shadows."""
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, tuple | list):
        return [map_tensors(part, change) for part in item]
    if isinstance(item, dict):
        return {key: map_tensors(part, change) for key, part in item.items()}
    if isinstance(item, torch.dtype):
        return torch.float64 if item.is_floating_point else torch.complex128 if item.is_complex else item
    return torch.device("cpu") if isinstance(item, torch.device) else item


def named(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument under its name in the operator's schema, with the defaults."""
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@dataclass
class Step:
    """One operator, with shadows for its arguments."""

    op: Any
    kind: Kind
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    sources: Sequence[Any]  # its own float arguments
    results: Sequence[Any]  # and its own results
    is_exact: bool = True  # of its arguments at first, and of its results once it has run

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return named(self.op, self.args, self.kwargs)

    @property
    def operands(self) -> list[Array]:
        """Its float arguments. A complex number is a pair."""
        floats = filter(is_real_or_complex, tensors_in((self.args, self.kwargs)))
        return [_as_real(tensor) for tensor in floats]

    def compute(self, *operands: Array) -> Any:
        """In float64, and on other `operands` if they are given."""
        others = iter(operands)

        def other(tensor: Any) -> Any:
            if not is_real_or_complex(tensor):
                return tensor.clone() if self.kind.is_in_place else tensor
            return _like(next(others), tensor, copy=self.kind.is_in_place)

        args, kwargs = map_tensors((self.args, self.kwargs), other) if operands else (self.args, self.kwargs)
        if not self.sources and self.results and "dtype" in self.named and self.results[0].is_floating_point():
            kwargs = {**kwargs, "dtype": torch.float64}
        elif not self.sources and torch.Tag.pointwise in self.op.tags:  # Integers would give float32.
            args = [arg.double() if _is_number_tensor(arg) else arg for arg in args]
        return self.op(*args, **kwargs)

    def traced(self, name: str, arithmetic: Arithmetic) -> Any:
        value = self.named[name]
        if not isinstance(value, torch.Tensor):
            return value
        return Traced(value.to(torch.float64).numpy(force=True), arithmetic, self.is_exact)


def _is_number_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype != torch.bool


def _as_real(tensor: Any) -> Array:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.to(torch.float64)
    return np.asarray(real.numpy(force=True))


def _like(values: Array, tensor: Any, copy: bool = False) -> Any:
    made = torch.from_numpy(np.array(values, copy=copy or None))
    return torch.view_as_complex(made.contiguous()) if tensor.is_complex() else made


Rule = Callable[[Step, Arithmetic], Any]  # gives NotImplemented for a form of its step that it doesn't know
_RULES: dict[str, Rule] = {}


def noisy(step: Step, arithmetic: Arithmetic) -> Any:
    """The step's results, each moved by the error that it may have."""
    name = step.kind.name
    is_real = not any(tensor.is_complex() for tensor in (*step.sources, *step.results))
    if not any(tensor.numel() for tensor in step.results):
        return step.compute()
    if is_real and name in _RULES and (result := _RULES[name](step, arithmetic)) is not NotImplemented:
        parts = result if isinstance(result, tuple) else (result,)
        step.is_exact = all(isinstance(part, Traced) and part.is_exact for part in parts)
        return [torch.as_tensor(plain(part)).reshape(own.shape) for part, own in zip(parts, step.results, strict=True)]
    if step.kind.is_move or not any(map(is_real_or_complex, step.results)) or name in _DECISIONS:
        return step.compute()
    step.is_exact = False
    if is_real and torch.Tag.pointwise in step.op.tags and len(step.results) == 1:
        return _function(step, arithmetic)
    return _routine(step, arithmetic)


def _function(step: Step, arithmetic: Arithmetic) -> Any:
    def compute(*moved: Array) -> Array:
        return _as_real(step.compute(*moved))

    name = "expit" if step.kind.name == "sigmoid" else step.kind.name
    return torch.as_tensor(arithmetic.function(name, compute, step.operands))


def _routine(step: Step, arithmetic: Arithmetic) -> Any:
    """Any other step is taken to be backward stable, with each result a sum along its longest axis."""
    operands = step.operands
    longest = max((max(x.shape, default=1) for x in operands), default=1)
    largest = max((x.size for x in operands), default=1)
    mixes = step.kind.name.lstrip("_").startswith(("linalg_", "fft_", "cholesky", "triangular", "ormqr", "geqrf"))

    def compute(*moved: Array) -> list[Array]:
        return [_as_real(y) if is_real_or_complex(y) else y.numpy() for y in tensors_in(step.compute(*moved))]

    def summed(y: Array, result: Any) -> Any:
        if not is_real_or_complex(result) or not y.size:
            return _like(y, result)
        # Transforms and factorizations are accurate beside the whole result, and not beside each element.
        norm = np.sqrt(np.mean(np.square(y), where=np.isfinite(y))) if mixes else 0.0
        return _like(arithmetic.total(Sum(y, np.asarray(norm), max(longest, largest // y.size), None)), result)

    return list(map(summed, arithmetic.opaque(compute, operands), step.results))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("add", "sub", "rsub")
def _add(step: Step, arithmetic: Arithmetic) -> Any:
    a, b = step.traced("self", arithmetic), step.traced("other", arithmetic)
    if step.kind.name == "rsub":
        a, b = b, a
    b = b if step.named["alpha"] == 1 else b * step.named["alpha"]
    return a + b if step.kind.name == "add" else a - b


@_rule("mul")
def _multiply(step: Step, arithmetic: Arithmetic) -> Any:
    return step.traced("self", arithmetic) * step.traced("other", arithmetic)


@_rule("div")
def _divide(step: Step, arithmetic: Arithmetic) -> Any:
    quotient = step.traced("self", arithmetic) / step.traced("other", arithmetic)
    return {"floor": np.floor, "trunc": np.trunc, None: np.positive}[step.named.get("rounding_mode")](quotient)


@_rule("sqrt", "reciprocal", "rsqrt")
def _root(step: Step, arithmetic: Arithmetic) -> Any:
    x = step.traced("self", arithmetic)
    root = x if step.kind.name == "reciprocal" else np.sqrt(x)
    return root if step.kind.name == "sqrt" else np.reciprocal(root)


@_rule("pow")
def _power(step: Step, arithmetic: Arithmetic) -> Any:
    is_square = isinstance(exponent := step.named["exponent"], int | float) and exponent == 2
    return np.square(step.traced("self", arithmetic)) if is_square else NotImplemented


@_rule("arange")
def _count(step: Step, arithmetic: Arithmetic) -> Any:
    values = _as_real(step.compute())
    return Traced(values, arithmetic) if (values == np.rint(values)).all() else NotImplemented


@_rule("sum", "mean", "var", "std", "var_mean", "std_mean")
def _reduce(step: Step, arithmetic: Arithmetic) -> Any:
    x = step.traced("self", arithmetic)
    axes = tuple(step.named.get("dim") or ()) or None if x.ndim else None
    name, _, second = step.kind.name.partition("_")
    if name in ("sum", "mean"):
        return getattr(np, name)(x, axes)
    correction = step.named.get("correction", int(step.named.get("unbiased", True)))
    spread = getattr(np, name)(x, axes, ddof=1 if correction is None else correction)
    return (spread, np.mean(x, axes)) if second else spread


@_rule("cumsum")
def _running_sum(step: Step, arithmetic: Arithmetic) -> Any:
    x = step.traced("self", arithmetic)
    return np.cumsum(x, step.named["dim"] if x.ndim else None)


@_rule("mm", "bmm", "mv", "dot")
def _matmul(step: Step, arithmetic: Arithmetic) -> Any:
    return np.matmul(*(step.traced(name, arithmetic) for name in list(step.named)[:2]))


@_rule("convolution")
def _convolution(step: Step, arithmetic: Arithmetic) -> Any:
    def multiply(x: Array, weights: Array) -> Array:
        return _as_real(step.op(torch.as_tensor(x), torch.as_tensor(weights), None, *step.args[3:]))

    y = products._product(multiply, (step.traced("input", arithmetic), step.traced("weight", arithmetic)), (None, None))
    if (bias := step.traced("bias", arithmetic)) is None:
        return y
    return y + bias.reshape(-1, *[1] * len(step.named["stride"]))


@_rule(*_WHOLE_NUMBERS, "_to_copy")
def _to_whole_numbers(step: Step, arithmetic: Arithmetic) -> Any:
    """No margin can be added after a jump, so a computed argument gets it before."""
    result = step.results[0]
    if step.kind.name == "_to_copy" and (
        (result.is_floating_point() and result.itemsize > 1) or result.dtype == torch.bool
    ):
        return NotImplemented
    if not step.sources:
        return NotImplemented
    x, *others = step.operands
    moved = x if step.is_exact else arithmetic.function("positive", np.positive, [x])
    return Traced(step.compute(moved, *others).numpy(), arithmetic)


@_rule("eq", "ne", "lt", "le", "gt", "ge")
def _compare(step: Step, arithmetic: Arithmetic) -> Any:
    """A number is rounded to the type of the tensor that it is compared with."""
    x, limit = step.named["self"], step.named["other"]
    if not isinstance(limit, float):
        return NotImplemented
    dtype = step.sources[0].dtype
    if dtype.itemsize == 2:
        return step.op(x, float(arithmetic.stored(np.asarray(limit), DTYPES[str(dtype).removeprefix("torch.")])))
    return step.op(x, float(arithmetic.constant(limit)))


@_rule("argmax", "argmin", "max", "min", "topk", "sort")
def _rank(step: Step, arithmetic: Arithmetic) -> Any:
    """PyTorch promises the first of equal values, except in `topk` and in a sort that isn't stable."""
    x, name = step.named["self"], step.kind.name
    if is_real_or_complex(step.results[-1]) or not x.ndim or not step.sources:
        return NotImplemented
    axis = step.named["dim"]
    frees_ties = name == "topk" or (name == "sort" and not step.named.get("stable"))
    dtype = None if step.is_exact else DTYPES[str(step.sources[0].dtype).removeprefix("torch.")]
    keys = pushed_together(_as_real(x), axis, arithmetic, dtype, frees_ties)
    *values, indices = tensors_in(step.compute(keys))
    if not values:
        return indices
    return x.gather(axis, indices if indices.ndim == x.ndim else indices.unsqueeze(axis)), indices
