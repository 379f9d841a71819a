"""What a built library or object file says of itself. pyelftools is imported late, since few runs need it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ARCHIVE_START = b"!<arch>\n"


def is_archive(path: Path) -> bool:
    """Whether it is a static library."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_ARCHIVE_START)) == _ARCHIVE_START
    return False


def processor_of(path: Path) -> str | None:
    with _opened(path) as elf:
        return elf and f"{elf.get_machine_arch().replace('x64', 'x86-64')} ({elf.elfclass}-bit)"


def soname_of(path: Path) -> str | None:
    """The name under which a program that was linked with this shared library will look for it."""
    with _opened(path) as elf:
        segments = elf.iter_segments("PT_DYNAMIC") if elf else ()
        return next((tag.soname for segment in segments for tag in segment.iter_tags("DT_SONAME")), None)


def defined_symbols(path: Path) -> set[str] | None:
    """Those that other files can use. None if the file doesn't list them, as with link-time optimization."""
    if is_archive(path):
        return _archive_index(path)
    with _opened(path) as elf:
        if not elf or any(section.name.startswith(".gnu.lto_") for section in elf.iter_sections()):
            return None
        tables = elf.iter_sections("SHT_DYNSYM" if elf["e_type"] == "ET_DYN" else "SHT_SYMTAB")
        symbols = (symbol for table in tables for symbol in table.iter_symbols())
        return {s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF" and s["st_info"]["bind"] != "STB_LOCAL"}


def _archive_index(path: Path) -> set[str] | None:
    """After a header of 60 bytes, an archive has a count, that many offsets of 4 bytes, and then the names."""
    with path.open("rb") as file:
        header = file.read(len(_ARCHIVE_START) + 60).removeprefix(_ARCHIVE_START)
        if not header.startswith(b"/ "):
            return None
        index = file.read(int(header[48:58]))
    return {*index[4 + 4 * int.from_bytes(index[:4]) :].decode(errors="replace").split("\0")}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """None if it is no ELF file."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with contextlib.ExitStack() as stack:
        try:
            elf = ELFFile(stack.enter_context(path.open("rb")))
        except (OSError, ELFError):
            elf = None
        yield elf
