"""Reads a spec's case groups, and multiplies each out into choices."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from opgauge.cases.families import FAMILIES, Choice, float_inputs
from opgauge.cases.scope import About
from opgauge.cases.settings import Axis, SettingsReader, multiply
from opgauge.spec.document import Node
from opgauge.spec.grammar import Expression, expression, integer
from opgauge.spec.model import Operation, PerDType
from opgauge.spec.reader import read_per_dtype

GATES = ("min_snr_bits", "max_relative_l2", "max_weighted_l1", "max_sign_flips", "max_rounded_to_zero")
_DEFAULT_SIZE = 5
_FEW_MULTIPLES = 9
_GROUP_KEYS = ("why", "use", "along", "into", "turns", "where", "gates", "suite", "sample")


@dataclass
class CaseGroup:
    name: str
    node: Node
    axes: dict[str, Axis]
    why: str = ""
    suite: str = "default"
    turns: list[str] = field(default_factory=list)
    where: Expression | None = None
    gates: Mapping[str, Mapping[str, PerDType]] = field(default_factory=dict)
    sample: Mapping[str, int] = field(default_factory=dict)
    refusal: str | None = None


class GroupReader:
    def __init__(self, op: Operation) -> None:
        self.op = op
        self.settings = reader = SettingsReader(op)
        self.base = Choice(dict.fromkeys(reader.sizes, _DEFAULT_SIZE) | dict.fromkeys(reader.dims, (3,)))
        self.base |= Choice({name: size.one_of[0] for name, size in op.sizes.items() if size.one_of})
        if defaults := op.document.mapping().get("defaults"):
            chosen, *others = multiply([*reader.axes(defaults.fields((), reader.keys)).values()], defaults)
            if others:
                raise defaults.error("each default is one value; lists belong in the cases")
            self.base |= Choice(chosen.settings)
        self.base = _movable(op, self.base, 0)
        # A group covers every dtype and every value of an enumeration, unless it says otherwise.
        enumerations = {a.name: a.values for a in op.attributes.values() if a.values} | dict(op.dtypes)
        self.enumerations = {
            name: [(Choice.named if len(values) > 1 else Choice)({name: value}) for value in values]
            for name, values in enumerations.items()
        }

    def read(self, node: Node, suite: str = "default") -> CaseGroup:
        op, reader = self.op, self.settings
        fields = node.fields((), [*reader.keys, *_GROUP_KEYS])

        def names(key: str, what: str, known: Iterable[str]) -> list[str]:
            return [item.choice(what, [*known]) for item in fields[key].items()] if key in fields else []

        group = CaseGroup(node.key, node, reader.axes({k: v for k, v in fields.items() if k not in _GROUP_KEYS}))
        along = names("along", "size", [*reader.sizes, *reader.dims, *op.attributes])
        into = names("into", "input", reader.inputs) or float_inputs(op)
        families = names("use", "family", FAMILIES) or [name for name in FAMILIES if name == node.key]
        for name in families:
            group.axes[f"use {name}"] = [_movable(op, c, _FEW_MULTIPLES) for c in FAMILIES[name](op, along, into)]
            if not group.axes[f"use {name}"]:
                raise node.error(f"the family {name!r} has nothing to vary; does it need 'along' or 'into'?")
        for key in ("along", "into"):
            if key in fields and not families:
                raise fields[key].error(f"only a family takes this; add 'use' with one of: {', '.join(FAMILIES)}")
        group.why = fields["why"].text() if "why" in fields else " ".join(FAMILIES[n].__doc__ or "" for n in families)
        group.suite = fields["suite"].require_name(fields["suite"].text()) if "suite" in fields else suite
        group.turns = names("turns", "list", dict.fromkeys([*group.axes, *self.enumerations]))
        if "where" in fields:
            known = [*reader.sizes, *reader.derived, *reader.dims, *op.attributes, *op.dtypes]
            group.where = expression(fields["where"], known)
        if "gates" in fields:
            words = [value for a in op.attributes.values() if a.type_text == "str" for value in a.values]
            group.gates = {
                output: {gate: read_per_dtype(n, op.case_dtypes, words) for gate, n in gates.fields((), GATES).items()}
                for output, gates in fields["gates"].fields((), [output.name for output in op.outputs]).items()
            }
        if "sample" in fields:
            shared = [size for size in reader.sizes if all(size in map(str, output.shape) for output in op.outputs)]
            group.sample = {size: integer(count, 1) for size, count in fields["sample"].fields((), shared).items()}
        return group

    def choices(self, group: CaseGroup, crossed: Collection[str] = ()) -> Iterator[Choice]:
        """Lists in `crossed` multiply out even where the group has them take turns."""
        own = {name: axis for name, axis in group.axes.items() if name not in group.turns}
        for chosen in multiply([*own.values()], group.node):
            rest = {n: axis for n, axis in self.enumerations.items() if n not in chosen.settings}
            rest |= {name: group.axes[name] for name in group.turns if name in group.axes}
            choices = multiply([[chosen], *(a for n, a in rest.items() if n not in group.turns)], group.node)
            for name in sorted(rest.keys() & group.turns):
                # A kernel picks its code by dtype, so dtypes never take turns.
                if name in self.op.dtypes or name in crossed:
                    choices = multiply([choices, rest[name]], group.node)
                else:
                    choices = [choice | _turn(choice, rest[name]) for choice in choices]
            yield from (self.base | choice for choice in choices)


def _movable(op: Operation, choice: Choice, few: int) -> Choice:
    """Lets the declared sizes of a choice move to valid values. Lengths up to `few` count whole multiples."""
    movable = {
        name: About(value, counts_multiples=value <= few)
        for name, value in choice.settings.items()
        if name in op.sizes and isinstance(value, int)
    }
    return Choice({**choice.settings, **movable}, choice.labels)


def _turn(choice: Choice, axis: Axis) -> Choice:
    """By a hash, not a count, so that a new case doesn't rename those after it."""
    return axis[zlib.crc32(repr(choice.labels).encode()) % len(axis)]
