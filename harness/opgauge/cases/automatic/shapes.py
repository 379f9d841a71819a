"""The automatic groups that change sizes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from opgauge.cases.automatic.classes import CLASSES, FEW, WIDE
from opgauge.cases.automatic.crossing import case_in, crossed
from opgauge.cases.automatic.study import Axis, Study, pick
from opgauge.cases.case import Case
from opgauge.errors import SetupError
from opgauge.spec.model import Dims

_WIDTHS = (768, 2560, 3584, 4096, 5120, 7168, 11008, 14336)
_VOCABULARY = 128256
_SQUARES = (4, 16, 67, 128, 256)

Wanted = tuple[Mapping[Axis, int], int]  # some sizes, and one for all the others


def classes(study: Study) -> Iterator[Case]:
    """A kernel picks its code by dtype and by the class of each size, so every combination of those is entered."""
    main, *others = study.forms
    why = classes.__doc__ or ""
    for templates in main.templates.values():
        for case in crossed(study, main.free, templates):
            yield _named(study, case, "classes", why, main.free)
    # All triples of one array's dimensions would be too large, so a further one meets only its neighbour.
    known = {axis.label for axis in main.axes}
    narrow = [each for each in CLASSES if each is not WIDE]
    for form in others:
        pairs = [pair for pair in itertools.pairwise(form.free) if {axis.label for axis in pair} - known]
        for pair, templates, chosen in itertools.product(
            pairs, form.templates.values(), itertools.product(narrow, narrow)
        ):
            row = dict.fromkeys(form.free, FEW) | dict(zip(pair, chosen, strict=True))
            if found := case_in(study, pick(templates, [each.name for each in chosen]), form.free, row):
                yield _named(study, found, "classes", why, form.free)


def widths(study: Study) -> Iterator[Case]:
    """The widths of real models, and a vocabulary, along each input's last axis. Libraries have code for each."""
    last = _last_axes(study)
    wanted = [({axis: width}, 2) for axis in last for width in _WIDTHS]
    wanted += [({axis: _VOCABULARY}, 1) for axis in last]
    return _sized(study, "widths", widths.__doc__, wanted)


def square(study: Study) -> Iterator[Case]:
    """Equal sizes get code of their own, and hide a mix-up between them."""
    free = study.forms[0].free
    wanted: list[Wanted] = [({}, size) for size in _SQUARES if len(free) > 1]
    wanted += [(dict.fromkeys(pair, 48), 3) for pair in itertools.combinations(free, 2) if len(free) > 2]
    return _sized(study, "square", square.__doc__, wanted)


def long_rows(study: Study) -> Iterator[Case]:
    """A very long row among enough others to fill a tile, where kernels split the row and 16-bit counters overflow."""
    wanted = [({axis: 32768}, 16) for axis in _last_axes(study)[:1] if len(study.forms[0].free) > 1]
    return _sized(study, "long_rows", long_rows.__doc__, wanted)


def wide_batch(study: Study) -> Iterator[Case]:
    """A batch of tokens at a model's width, where kernels divide their work in another way."""
    free = study.forms[0].free
    wanted = [({rows: 512, axis: 7168}, 2) for axis in _last_axes(study)[:1] for rows in free[:2] if rows is not axis]
    return _sized(study, "wide_batch", wide_batch.__doc__, wanted[:1])


def huge(study: Study) -> Iterator[Case]:
    """Every size in the thousands, with rows of over 10,000."""
    free = study.forms[0].free
    wanted = [({axis: 10240 if len(free) > 1 else 2**24 + 3}, 2048) for axis in _last_axes(study)[:1]]
    return _sized(study, "huge", huge.__doc__, wanted)


def with_sizes(study: Study, template: Case, sizes: Mapping[Axis, int], rest: int) -> Case | None:
    """The nearest valid case from those sizes upward. Only the `rest` may come down to meet their limits."""
    scope = {**template.parameters, **template.attributes}
    chosen = {}
    for axis in study.forms[0].free:
        try:
            limits = axis.limits(scope)
        except SetupError:  # Its rule has no value beside the sizes chosen so far.
            return None
        size = limits.at_least(sizes.get(axis, rest))
        if size > limits.high:
            if axis in sizes:
                return None
            size = limits.at_least(int(limits.high) // limits.step * limits.step)
        chosen[axis] = size
        if axis.index is None or axis.is_spelt:
            scope[axis.label] = size
    return study.resized(template, chosen)


def _sized(study: Study, group: str, why: str | None, wanted: Sequence[Wanted]) -> Iterator[Case]:
    form = study.forms[0]
    for (sizes, rest), (dtypes, templates) in itertools.product(wanted, form.templates.items()):
        template = pick(templates, [(axis.label, size) for axis, size in sizes.items()], rest, dtypes)
        if case := with_sizes(study, template, sizes, rest):
            yield _named(study, case, group, why or "", form.free)


def _named(study: Study, case: Case, group: str, why: str, axes: Sequence[Axis]) -> Case:
    return study.named(case, group, why, {axis.label: axis.read(case.parameters) for axis in axes})


def _last_axes(study: Study) -> list[Axis]:
    """The free sizes that some input has as the length of its rows, in the order of the inputs."""
    ends = [tensor.shape[-1] for tensor in study.op.inputs if tensor.shape]
    names = dict.fromkeys(end.name if isinstance(end, Dims) else end.text for end in ends)
    free = study.forms[0].free
    return [axis for name in names for axis in free if axis.key == name and axis.index in (None, axis.rank - 1)]
