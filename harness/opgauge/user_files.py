"""Which of the user's files a run reads: a cluster's workers need them, and no report may replace them."""

import ast
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from opgauge.adapters.c.mapping import MAPPING_SUFFIXES, MappingFile
from opgauge.cases.expand import benchmarks_of, cases_of
from opgauge.cases.stored import Stored
from opgauge.plugins import CONTRACT_SUFFIX, EXPECTED_SUFFIX, NamedSource, Source
from opgauge.run.catalog import Catalog
from opgauge.run.plan import RunPlan
from opgauge.spec.functions import Function
from opgauge.spec.model import Operation
from opgauge.user_imports import Folder


def plan_inputs(plan: RunPlan, sent: Sequence[Path] | None = None, expected: bool = True) -> Iterator[Path]:
    """What a run reads. `--write-expected` may rewrite the files of `expected` failures."""
    yield from inputs(plan.catalog, plan.backends, expected)
    yield from filter(None, [plan.request.tolerances, *(sent or ())])
    if expected:
        yield from plan.request.expected
        yield from (Path(known.name) for found in plan.backends.values() if (known := found.expected_failures))


def inputs(catalog: Catalog, sources: Collection[Source], expected: bool = True) -> Iterator[Path]:
    """Every spec, since all are read, and the code of the backends and of the user's specs, with its data."""
    yield from (Path(op.document.place.file) for op in catalog.operations.values())
    yield from (Path(text) for source in sources if isinstance(source, NamedSource) for _, text in source.options)
    for path in code_files(sources, [catalog.operations[name] for name in catalog.own]):
        if expected or not path.name.endswith(EXPECTED_SUFFIX):
            yield from (path, *_mentioned(path))


def code_files(sources: Iterable[Source], ops: Iterable[Operation]) -> list[Path]:
    """The files that backends and specs name, and the modules beside those that they import."""
    named = [path for source in sources for path in _of_backend(source)] + [p for op in ops for p in _of_spec(op)]
    paths: dict[Path, None] = {}
    for path in named:
        _add(path, [*Folder(path.parent).with_enclosing_package()], paths)
    return list(paths)


def _of_backend(source: Source) -> Iterator[Path]:
    if isinstance(source, NamedSource):
        yield from files_in_options(source).values()
        if path := source.path:
            yield from (path, path.with_suffix(EXPECTED_SUFFIX), path.with_suffix(CONTRACT_SUFFIX))
            if path.suffix.lower() in MAPPING_SUFFIXES:
                yield from MappingFile(path).files()


def files_in_options(source: NamedSource) -> dict[str, Path]:
    """Such as a bundle. A bare word, like a device's number, is no path even if a file has that name."""
    return {key: Path(text).absolute() for key, text in source.options if {*"./"} & {*text} and Path(text).is_file()}


def _of_spec(op: Operation) -> Iterator[Path]:
    checks = [output.tolerance.check for output in op.outputs]
    cases = (*cases_of(op), *benchmarks_of(op))
    distributions = {draw.distribution for case in cases for draw in case.draws.values() if draw}
    yield from (stored.path for stored in distributions if isinstance(stored, Stored))
    for function in (op.reference, op.generator and op.generator.function, *checks, *distributions):
        if isinstance(function, Function) and isinstance(function.module, Path):
            yield function.module


def _add(path: Path, folders: Sequence[Folder], paths: dict[Path, None]) -> None:
    """A file, and what it imports from `folders`. What is missing here, the worker will report."""
    if path in paths or not path.is_file():
        return
    paths[path] = None
    for name in _imported(path):
        for pattern in (f"{name}.py", f"{name}.so", f"{name}.*.so", f"{name}/**/*.py", f"{name}/**/*.so"):
            for module in (file for each in folders if each.only in (None, name) for file in each.path.glob(pattern)):
                _add(module, folders, paths)


def _imported(path: Path) -> Iterator[str]:
    for node in _nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _mentioned(path: Path) -> Iterator[Path]:
    """The files whose names stand in a module's strings, such as its weights or an extension's source."""
    for node in _nodes(path):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            # Unlike a Path's method, this takes any text, however long.
            yield from filter(os.path.isfile, [path.parent / node.value, Path(node.value)])


def _nodes(path: Path) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ()
    except (SyntaxError, ValueError, OSError):
        return ()
