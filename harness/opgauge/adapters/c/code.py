"""The code that a mapping names: how it is linked, and whether it really holds the mapping's symbols."""

from collections.abc import Sequence

from opgauge.adapters.c import binaries
from opgauge.adapters.c.build import Toolchain
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.functions import Function
from opgauge.adapters.c.mapping import MappingFile
from opgauge.errors import SetupError


def library_arguments(mapping: MappingFile, is_portable: bool) -> list[str]:
    """The linker's arguments for the mapping's library. If `is_portable`, it is later found by name, not by path."""
    if mapping.library and not mapping.library.is_file():
        raise mapping.fields["library"].error(f"there is no file {mapping.library}")
    if library := mapping.library:
        return [f"-L{library.parent}", f"-l:{library.name}"] if is_portable else [str(library)]
    if name := mapping.system_library:
        return [name if "/" in name else f"-l:{name}"]
    return []


def missing_symbol(mapping: MappingFile, function: Function) -> SetupError:
    hint = 'it must not be static or hidden; C++ needs extern "C", and Rust #[no_mangle]'
    return function.node.error(f"{mapping.code_name} has no {function.symbol!r}; {hint}")


def check_symbols(toolchain: Toolchain, entries: Sequence[Entry]) -> None:
    """If the user's `expf` were missing, the C library's would quietly be judged in its place, and pass."""
    mapping = toolchain.mapping
    if mapping.system_library:
        return
    files = [*toolchain.compile_sources(), *filter(None, [mapping.library])]
    defined = [binaries.defined_symbols(file) for file in files]
    for entry in entries:
        if not any(symbols is None or entry.run.symbol in symbols for symbols in defined):
            raise missing_symbol(mapping, entry.run)
