"""Specs as Markdown: the manual's page on operations is this, for the built-in ones."""

import collections
from collections.abc import Iterable, Iterator

from opgauge.cases.automatic.coverage import coverage
from opgauge.cases.expand import benchmarks_of, cases_of, read_group, study_of
from opgauge.cases.families import label
from opgauge.cases.selection import choose_cases
from opgauge.spec.model import Attribute, Operation


def signature(op: Operation) -> str:
    keywords = [*map(_keyword, op.attributes.values())]
    parameters = [*(tensor.name for tensor in op.inputs), *["*"] * bool(keywords), *keywords]
    results = ", ".join(output.name for output in op.outputs)
    return f"{op.name}({', '.join(parameters)}) -> {f'({results})' if len(op.outputs) > 1 else results}"


def _keyword(attribute: Attribute) -> str:
    if attribute.default_formula:
        return f"{attribute.name}={attribute.default_formula}"
    return attribute.name if attribute.default is None else f"{attribute.name}={attribute.default!r}"


def render_datasheets(ops: Iterable[Operation]) -> str:
    return "\n\n".join(part for op in ops for part in _datasheet(op) if part) + "\n"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _datasheet(op: Operation) -> Iterator[str]:
    yield f"## {op.name}"
    yield f"`{signature(op)}`"
    yield op.summary
    yield " ".join(f"`{name}` is {' or '.join(dtypes)}." for name, dtypes in op.dtypes.items())
    yield " ".join(f"`{name}` is `{size.value}`." for name, size in op.sizes.items() if size.value)
    rows = []
    for tensor in op.inputs:
        notes = ["input", "optional" * tensor.optional, "rows may have gaps" * tensor.strided]
        notes += [f"≥ 0 where `{tensor.nonnegative}`"] if tensor.nonnegative else []
        notes += [f"may also be {' or '.join(tensor.also)}"] if tensor.also else []
        notes += [f"whole numbers below `{tensor.index}`"] if tensor.index else []
        notes += [f"blocks of `{tensor.blocks}`"] if tensor.blocks else []
        rows.append([f"`{tensor.name}`", tensor.dtype, f"`{tensor.shape_text}`", "; ".join(filter(None, notes))])
    for output in op.outputs:
        notes = [f"output: {output.tolerance}", "rows may have gaps" * output.strided]
        notes += [f"axes reversed if `{output.reversed}`"] if output.reversed else []
        rows.append([f"`{output.name}`", output.dtype, f"`{output.shape_text}`", "; ".join(filter(None, notes))])
    yield _table(["array", "dtype", "shape", "role and tolerance"], rows)
    yield _table(
        ["attribute", "type", "notes"],
        [[f"`{a.name}`", a.type_text, _notes(a)] for a in op.attributes.values() if _notes(a) or a.is_list],
    )
    refusals = [[rule.verdict, rule.why, "yes" if rule.examples else "no"] for rule in op.refusals]
    yield _table(["refused as", "unless", "tested"], refusals)

    groups = collections.defaultdict(list)
    for case in cases_of(op):
        if not case.refused and not case.is_automatic:
            groups[case.group].append(case)
    rows = []
    for name, cases in groups.items():
        gates = {
            f"{output} {gate} {limit:g} ({key})": 0
            for output, by_gate in read_group(op, name).gates.items()
            for gate, limits in by_gate.items()
            for key, limit in limits.items()
            if any(key in (case.dtype, *case.attributes.values()) for case in cases)
        }
        suite = "" if cases[0].suite == "default" else f" (suite `{cases[0].suite}`)"
        rows.append(
            [f"`{name}`{suite}", str(len(cases)), cases[0].why + (f" Gates: {', '.join(gates)}." if gates else "")]
        )
    yield _table(["cases", "count", "why"], rows)
    yield _automatic(op)
    workloads = {
        case.group: " and ".join(label(draw.layout.shape) for draw in case.draws.values() if draw)
        for case in benchmarks_of(op)
    }
    yield (
        "Benchmarks: " * bool(workloads)
        + "; ".join(f"`{name}` {shapes}" for name, shapes in workloads.items())
        + "." * bool(workloads)
    )


def _automatic(op: Operation) -> str:
    counts = collections.Counter(case.group for case in cases_of(op) if case.is_automatic)
    sentences = [f"Automatic cases: {', '.join(f'`{name}` {count}' for name, count in counts.items())}."] * bool(counts)
    study = study_of(op)
    if axes := study.forms and study.forms[0].free:
        found = coverage(study, axes, choose_cases([op]))
        sizes = ", ".join(f"`{axis.label}`" for axis in axes)
        sentences += [
            f"The default suite enters {len(found.entered)} of {found.possible} class combinations of {sizes}."
        ]
    return " ".join(sentences)


def _notes(attribute: Attribute) -> str:
    notes = (
        ["one of " + ", ".join(f"`{value}`" for value in attribute.values)]
        if attribute.values and attribute.type != "bool"
        else []
    )
    return "; ".join(notes + ([f"passed only where `{attribute.when}`"] if attribute.when else []))
