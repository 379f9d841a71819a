"""Finds plugins, and turns the name of a backend into the backend. This imports the code under test."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Protocol

import pluggy

from opgauge import hooks
from opgauge.adapters.c.backend import load_mapping
from opgauge.adapters.c.mapping import MAPPING_SUFFIXES
from opgauge.adapters.kernel_file import load_kernel_file
from opgauge.backend import Backend
from opgauge.contract import load_contracts
from opgauge.errors import SetupError, unknown
from opgauge.formats import Format, add_format
from opgauge.rounding.levels import Precision
from opgauge.spec.functions import describe_exception
from opgauge.spec.model import Operation
from opgauge.spec.reader import load_specs

EXPECTED_SUFFIX, CONTRACT_SUFFIX = ".expected.yaml", ".contract.yaml"  # of the files beside a kernel file

_FileReader = Callable[[Path, Mapping[str, str]], Backend]
_FILE_TYPES: dict[str, _FileReader] = {".py": load_kernel_file} | dict.fromkeys(MAPPING_SUFFIXES, load_mapping)


@dataclass(frozen=True)
class Plugin:
    """What one entry point offers, as plain data; or why it is broken."""

    entry: EntryPoint
    backends: dict[str, bool] = field(default_factory=dict)  # name -> whether it runs by default
    specs: tuple[Path, ...] = ()
    suffixes: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ()
    error: str | None = None


def installed() -> list[EntryPoint]:
    """Ours first, so that another plugin can't take a built-in name."""
    found = sorted(entry_points(group="opgauge"), key=lambda e: not e.dist or e.dist.name != "opgauge")
    return [EntryPoint(entry.name, entry.value, entry.group) for entry in found]


def _call_hook(entry: EntryPoint, hook: str) -> Iterator[Any]:
    # One manager for each plugin, so that a broken one stops no other.
    manager = pluggy.PluginManager("opgauge")
    manager.add_hookspecs(hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()  # or a misspelt hook would be silent
    if not any(caller.get_hookimpls() for caller in vars(manager.hook).values()):
        raise SetupError("it implements no hook; is @opgauge.hookimpl missing?")
    for result in getattr(manager.hook, hook)():
        yield from [result] if isinstance(result, Backend | Format | Path | str | Mapping) else result


def _backends(entry: EntryPoint) -> dict[str, Backend]:
    backends = {}
    for backend in _call_hook(entry, "opgauge_backends"):
        if not isinstance(backend, Backend):
            raise TypeError(f"opgauge_backends gave {backend!r}, which is not an opgauge.Backend")
        backends[backend.name] = backend
    return backends


def _file_types(entry: EntryPoint) -> dict[str, _FileReader]:
    return {suffix: read for types in _call_hook(entry, "opgauge_file_types") for suffix, read in types.items()}


def _formats(entry: EntryPoint) -> tuple[Format, ...]:
    formats = tuple(_call_hook(entry, "opgauge_formats"))
    for format in formats:
        if not isinstance(format, Format):
            raise TypeError(f"opgauge_formats gave {format!r}, which is no opgauge.ElementFormat or BlockFormat")
    return formats


def inspect(entry: EntryPoint) -> Plugin:
    try:
        backends = {str(name): bool(backend.default) for name, backend in _backends(entry).items()}
        specs = tuple(map(Path, _call_hook(entry, "opgauge_specs")))
        return Plugin(entry, backends, specs, tuple(_file_types(entry)), _formats(entry))
    except (Exception, SystemExit) as error:
        return Plugin(entry, error=describe_exception(error))


def _with_formats(plugin: Plugin) -> Plugin:
    try:
        for format in plugin.formats:
            add_format(format)
    except (TypeError, ValueError) as error:
        return Plugin(plugin.entry, error=str(error))
    return plugin


def with_specs(plugins: Iterable[Plugin]) -> tuple[list[Plugin], dict[str, Operation]]:
    """Load the plugins' formats and specs. A plugin with a bad one, or with a name that is taken, counts as broken."""
    sound: list[Plugin] = []
    operations: dict[str, Operation] = {}
    # All formats come first, since a spec may name those of another plugin.
    for plugin in [*map(_with_formats, plugins)]:
        try:
            for other in sound:
                if taken := plugin.backends.keys() & other.backends.keys():
                    raise SetupError(f"the plugin {other.entry.name} already has a backend called {min(taken)}")
            operations = load_specs(plugin.specs, operations)
            sound.append(plugin)
        except SetupError as error:
            sound.append(Plugin(plugin.entry, error=str(error)))
    return sound, operations


class Source(Protocol):
    """A backend before it is loaded: small enough to send to the process that will load it."""

    @property
    def label(self) -> str:
        """Its identity in results, options included."""

    @property
    def argument(self) -> str:
        """What `--backend` takes to name it again."""

    def load(self) -> Backend: ...


@dataclass(frozen=True, eq=False)
class InMemory:
    """The source of a backend that exists only in this process."""

    label: str
    backend: Backend
    argument: str = ""

    def load(self) -> Backend:
        return self.backend


@dataclass(frozen=True)
class NamedSource:
    """A plugin's backend or a kernel file, with its options."""

    name: str
    entry: EntryPoint | None  # of the plugin that has it, or that reads its kind of file
    path: Path | None
    options: tuple[tuple[str, str], ...] = ()

    @property
    def label(self) -> str:
        return self.name + self._options_text

    @property
    def argument(self) -> str:
        return str(self.path or self.name) + self._options_text

    @property
    def _options_text(self) -> str:
        return ":" * bool(self.options) + ",".join(f"{key}={value}" for key, value in self.options)

    def load(self) -> Backend:
        """`precision` is an option of every backend. One that has such an option of its own gets it too."""
        options = dict(self.options)
        if "precision" not in options:
            return self._load(options)
        levels: list[str] = []
        mistake = None
        try:
            levels = sorted(Precision.of(options["precision"]).levels)
        except ValueError as error:  # It may still be a value of the backend's own option.
            mistake = SetupError(f"{self.label}: {error}")
        try:
            backend = self._load(options)
        except SetupError:
            backend = self._load({key: value for key, value in options.items() if key != "precision"})
            if mistake:
                raise mistake from None
        backend = copy.copy(backend)  # A plugin may hand the same object to everyone.
        backend.precision_option = levels
        return backend

    def _load(self, options: Mapping[str, str]) -> Backend:
        if self.path is None:
            assert self.entry
            backend = _backends(self.entry)[self.name]
            return backend.configure(options) if options else backend
        readers = _file_types(self.entry) if self.entry else _FILE_TYPES
        backend = readers[self.path.suffix.lower()](self.path, options)
        if (beside := self.path.with_suffix(EXPECTED_SUFFIX)).exists():
            backend.expected_failures = beside
        if (beside := self.path.with_suffix(CONTRACT_SUFFIX)).exists():
            backend.declared_contracts = load_contracts(beside)
        return backend


def split_options(text: str) -> tuple[str, str]:
    """A backend's name or file, and the text of its options."""
    split = None if Path(text).is_file() else re.fullmatch(r"(.*?):(\w+=.*)", text)
    return (split[1], split[2]) if split else (text, "")


def find_backend(text: str, plugins: Sequence[Plugin]) -> NamedSource:
    """`NAME` or `FILE`, with `:key=value,...` after it for options."""
    name, rest = split_options(text)
    rest = re.sub(r"(?<![^,])precision=\w+(,\w+(?=,|$))+", lambda levels: levels[0].replace(",", "+"), rest)
    options = tuple(sorted((key, value) for key, _, value in (o.partition("=") for o in rest.split(",") if o)))
    for plugin in plugins:
        if name in plugin.backends:
            return NamedSource(name, plugin.entry, None, options)
    if (path := Path(name).expanduser()).suffix or "/" in name:
        if not path.is_file():
            raise SetupError(f"{name}: no such kernel file")
        readers = {suffix: p.entry for p in reversed(plugins) for suffix in p.suffixes} | dict.fromkeys(_FILE_TYPES)
        if path.suffix.lower() not in readers:
            raise SetupError(
                f"{name}: a backend's file ends in one of {', '.join(sorted(readers))}; "
                "C source or a library is named in a YAML mapping"
            )
        return NamedSource(path.stem, readers[path.suffix.lower()], path.absolute(), options)
    message = unknown("backend", name, [name for plugin in plugins for name in plugin.backends]) + ", or a file"
    broken = [f"\nthe plugin {plugin.entry.name} is broken: {plugin.error}" for plugin in plugins if plugin.error]
    raise SetupError(message + "".join(broken))
