"""What is installed: operations and backends, found without loading any of their code here."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

from opgauge import plugins
from opgauge.cases.expand import benchmarks_of, cases_of
from opgauge.errors import SetupError
from opgauge.isolation.backend import LOAD_SECONDS, IsolatedBackend
from opgauge.isolation.caller import Description
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.plugins import Plugin, Source
from opgauge.spec.model import Operation
from opgauge.spec.reader import load_specs

_LOADS_AT_ONCE = 4

Survey = Callable[[Sequence[Source], Sequence[Operation]], dict[Source, Description]]


@dataclass(frozen=True)
class Catalog:
    plugins: Sequence[Plugin]
    operations: dict[str, Operation]

    @classmethod
    def load(cls, specs: Iterable[Path] = ()) -> "Catalog":
        found, shipped = _installed()
        catalog = cls(found, load_specs(specs, shipped))
        for name in sorted(catalog.own):
            validate(catalog.operations[name])
        return catalog

    @property
    def own(self) -> list[str]:
        """The operations that come from the user's folders."""
        shipped = _installed()[1]
        return [name for name, op in self.operations.items() if op is not shipped.get(name)]

    @property
    def replaced(self) -> list[str]:
        return [name for name in self.own if name in _installed()[1]]

    def backends(
        self,
        names: Sequence[str],
        ops: Sequence[Operation],
        required: bool = True,
        timed: bool = False,
        survey: Survey | None = None,
        timeout: float = 0,
    ) -> dict[Source, Description]:
        """The named backends, or the default ones. Only those asked for by name must be available."""
        sources: dict[Source, bool] = {}
        for name in names or [""]:
            if name in ("", "all"):
                offered = [n for p in self.plugins for n, default in p.backends.items() if default or name]
                sources = {plugins.find_backend(n, self.plugins): False for n in offered} | sources
            else:
                sources[plugins.find_backend(name, self.plugins)] = required
        found = describe(sources, ops, survey, timeout)
        return {source: d for source, d in found.items() if sources[source] or d.worth_timing or not timed}


def describe(
    sources: dict[Source, bool], ops: Sequence[Operation], survey: Survey | None = None, timeout: float = 0
) -> dict[Source, Description]:
    """Ask each backend about itself, here or through a `survey`. `sources` says for each whether it is required.

    A `timeout` above the usual limit for an import raises that limit, as a slow build needs.
    """
    seconds = max(LOAD_SECONDS, timeout)

    def ask(source: Source) -> Description:
        try:
            description = surveyed.get(source) or IsolatedBackend(source, seconds).describe(ops)
        except SetupError as error:
            if sources[source]:
                raise
            return Description(str(error))
        if sources[source] and description.unavailable:
            raise SetupError(f"the backend {source.label} is unavailable: {description.unavailable}")
        return description

    labels: dict[str, Source] = {}
    for source in sources:
        if (other := labels.setdefault(source.label, source)) != source:
            raise SetupError(f"{other.argument} and {source.argument} would both be called {source.label}")
    surveyed = survey([*sources], ops) if survey else {}
    return dict(zip(sources, _in_threads(ask, sources), strict=True))


def validate(op: Operation) -> None:
    """Find every mistake that can be found without running anything."""
    for function in (
        op.reference,
        op.generator and op.generator.function,
        *(output.tolerance.check for output in op.outputs),
    ):
        if function:
            function.load()
    cases_of(op)
    benchmarks_of(op)


@functools.cache
def _installed() -> tuple[list[Plugin], dict[str, Operation]]:
    return plugins.with_specs(_in_threads(_inspect, plugins.installed()))


def _in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Unlike an executor's threads, these don't make Ctrl-C or an error wait for a slow import."""
    turns = threading.Semaphore(_LOADS_AT_ONCE)
    futures = [(item, Future[R]()) for item in items]

    def work(item: T, future: Future[R]) -> None:
        with turns:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    try:
        for pair in futures:
            threading.Thread(target=work, args=pair, daemon=True).start()
        return [future.result() for _, future in futures]
    finally:
        for _, future in futures:
            future.cancel()


def _inspect(entry: EntryPoint) -> Plugin:
    try:
        worker = Worker(functools.partial(EntryPoint, entry.name, entry.value, entry.group), LOAD_SECONDS)
        try:
            return worker.call(plugins.inspect)
        finally:
            worker.close()
    except WorkerLost as lost:
        return Plugin(entry, error=f"importing it failed: {lost}")
