"""The automatic groups that change an array's layout or dtype. A kernel must get these right, or raise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opgauge.cases.automatic.classes import TILE
from opgauge.cases.automatic.shapes import with_sizes
from opgauge.cases.automatic.study import Study, pick
from opgauge.cases.case import Case
from opgauge.cases.views import VIEW_KINDS, View
from opgauge.dtypes import Shape
from opgauge.spec.model import Input

_SMALL = 2000  # elements: enough for several rows of several vectors
_LEAST_RANK = {"stepped": 1, "permuted": 3}  # Other views need two axes to differ from a plain array.


def layouts(study: Study) -> Iterator[Case]:
    """Array libraries hand kernels views, and a kernel that ignores their strides reads the wrong elements."""
    why = layouts.__doc__ or ""
    for dtypes, smalls in _small_cases(study).items():
        tiled = _tiled(study, dtypes)
        for kind in VIEW_KINDS:
            takers = [tensor.name for tensor in study.op.inputs if _takes(study, tensor, kind)]
            for names in [[name] for name in takers] + [takers] * (len(takers) > 1 and kind == "transposed"):
                # Only these two views have fast paths of their own.
                choices = {"ragged": smalls, "tiles": tiled if kind in ("transposed", "sliced") else []}
                for sizes, cases in choices.items():
                    if case := next((c for c in cases if all(_shows(kind, _shape(c, n)) for n in names)), None):
                        gap = (3 if sizes == "ragged" else TILE) if kind == "sliced" else 0
                        viewed = _viewed(study, case, dict.fromkeys(names, View(kind, gap)))
                        yield study.named(viewed, "layouts", why, dict.fromkeys(names, kind) | {"sizes": sizes})


def far_rows(study: Study) -> Iterator[Case]:
    """Rows so far apart that their offsets pass 2^31 or 2^32 elements. The gaps take addresses, but no memory."""
    op = study.op
    for smalls in _small_cases(study).values():
        for tensor in (*op.inputs, *(output for output in op.outputs if output.strided)):
            for case in smalls:
                inputs, outputs = case.blank_arrays(op)
                array = (*inputs, *outputs)[(*op.inputs, *op.outputs).index(tensor)]
                # With three rows or more, the stride itself still fits in 32 bits.
                if array is not None and (rows := math.prod(array.shape[:-1])) > 3:
                    for bits in (31, 32):
                        view = View("sliced", 2**bits // (rows - 1) + 1, is_promised=tensor.strided)
                        labels = {"array": tensor.name, "bits": bits}
                        yield study.named(
                            _viewed(study, case, {tensor.name: view}), "far_rows", far_rows.__doc__ or "", labels
                        )
                    break


def mixed_dtypes(study: Study) -> Iterator[Case]:
    """Models keep some inputs in another dtype, such as a float32 scale beside 16-bit activations."""
    inputs = study.op.inputs
    for dtypes, smalls in _small_cases(study).items():
        for other in dict.fromkeys(dtype for tensor in inputs for dtype in tensor.also):
            takers = [tensor.name for tensor in inputs if other in tensor.also]
            for names in [[name] for name in takers] + [takers] * (len(takers) > 1):
                for sizes, cases in {"ragged": smalls, "tiles": _tiled(study, dtypes)}.items():
                    case = next((c for c in cases if all(c.draws[name] for name in names)), None)
                    if case and all(case.scope(study.op)[name] != other for name in names):
                        mixed = study.change(case, {f"{name}.dtype": other for name in names})
                        labels = dict.fromkeys(names, other) | {"sizes": sizes}
                        yield study.named(mixed, "mixed_dtypes", mixed_dtypes.__doc__ or "", labels, may_decline=True)


def _small_cases(study: Study) -> dict[str, list[Case]]:
    """For each choice of dtypes, the spec's own cases, with the most ordinary and handiest first."""
    found: dict[str, list[Case]] = {}
    for case in sorted(study.ordinary, key=lambda c: (study.oddity(c), abs(math.log(c.elements / _SMALL)))):
        if case.elements <= 64 * _SMALL:
            found.setdefault(study.dtypes_of(case), []).append(case)
    return found


def _tiled(study: Study, dtypes: str) -> Sequence[Case]:
    """A case in which the last sizes are whole tiles, if the spec allows one."""
    form = study.forms[0]
    if dtypes not in form.templates:
        return []
    tiles = [axis for axis in form.free if axis.widest.high >= 2 * TILE][-3:]
    sizes = {axis: TILE * (1 + i % 2) for i, axis in enumerate(tiles)}
    case = with_sizes(study, pick(form.templates[dtypes], dtypes), sizes, 2) if tiles else None
    return [case] if case else []


def _takes(study: Study, tensor: Input, kind: str) -> bool:
    """Equal rows would spoil a generator's relations, and the rows of a strided array may not overlap."""
    is_related = study.op.generator and tensor.name in study.op.generator.makes
    if kind == "broadcast":
        return not (is_related or tensor.strided)
    return not (kind == "sliced" and tensor.strided)


def _shape(case: Case, name: str) -> Shape:
    return draw.layout.shape if (draw := case.draws[name]) else ()


def _shows(kind: str, shape: Shape) -> bool:
    """Whether ignoring the strides of such a view would give other elements."""
    return len(shape) >= _LEAST_RANK.get(kind, 2) and min(shape) > 1


def _viewed(study: Study, case: Case, views: Mapping[str, View]) -> Case:
    viewed = study.change(case, {f"views.{name}": view for name, view in views.items()})
    return replace(viewed, may_decline=not all(view.is_promised for view in views.values()))
