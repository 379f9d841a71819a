"""AddressSanitizer: the flags that build it into a driver, and its reports as faults."""

import re
from dataclasses import dataclass
from pathlib import Path

from opgauge.adapters.c.build import GENERATED_FILE
from opgauge.adapters.c.mapping import MappingFile
from opgauge.faults import Fault

FLAGS = (
    "-fsanitize=address",
    "-fsanitize-recover=address",  # A kernel goes on after a bad read, so that its values are judged too.
    "-fno-omit-frame-pointer",
    "-fno-optimize-sibling-calls",  # or a kernel that ends with `memcpy` would be missing from the stack
    "-DOPGAUGE_SANITIZE",
)
ENDING = "exited with status 86"  # how driver.c has a process end after a report
_FRAME = re.compile(r"^ +#\d+ (?P<function>.*?) at (?P<file>.+?):(?P<line>\d+)(:\d+)?$", re.MULTILINE)


def require_instrumented(mapping: MappingFile) -> None:
    """The checks are put in by the compiler. On code that has none, a pass would only seem to mean more."""
    library = mapping.library
    if not mapping.sources and not (library and library.is_file() and b"__asan_" in library.read_bytes()):
        cure = "name its `source` instead, or build it with -g -fsanitize=address"
        raise mapping.code.error(f"AddressSanitizer can't see into {mapping.code_name}; {cure}")


@dataclass(frozen=True)
class Report:
    text: str
    array: str | None  # whose guards were touched, if any
    is_before: bool  # that array, and not past it
    access_bytes: int
    is_write: bool

    @property
    def shown(self) -> str:
        """Up to its summary, without our own frames, and without the addresses and maps that say little here."""
        text = re.sub(rf"^ +#.*{GENERATED_FILE}.*\n( +#.*\n)*", "", self.text, flags=re.MULTILINE)
        before, title, rest = text.partition("SUMMARY: ")
        lines = [line for line in before.splitlines() if line and not re.search("^==|is a wild pointer", line)]
        return "\n".join([*lines, title + rest.partition("\n")[0], ""])

    def fault(self, folder: Path) -> Fault:
        """`folder` is where the compiler ran."""
        named = re.search(r"SUMMARY: AddressSanitizer: (\S+)", self.text)
        error = named[1] if named else "an error"
        line = self._line_at_fault(folder)
        if error in ("SEGV", "BUS", "FPE", "ILL"):
            return Fault("crash", f"killed by SIG{error}{line}")
        access = f"a {'write' if self.is_write else 'read'} of {self.access_bytes} byte{'s' * (self.access_bytes > 1)}"
        if self.array:
            what = f"{access} goes {'before the start' if self.is_before else 'past the end'} of {self.array}"
        elif "buffer-" in error:  # such as heap-buffer-overflow
            what = f"{error} in {access}"
        else:
            return Fault("crash", f"AddressSanitizer: {error}{line}")
        return Fault("overrun", f"AddressSanitizer: {what}{line}", is_stray_write=self.is_write)

    def _line_at_fault(self, folder: Path) -> str:
        """The innermost in the user's own code, and so not in `memcpy` or in the header of an intrinsic."""
        for frame in _FRAME.finditer(self.text.partition("\n\n")[0]):
            if (folder / frame["file"]).is_file() and not re.match("/usr/.*include/", frame["file"]):
                return f" at {Path(frame['file']).name}:{frame['line']} in {frame['function']}"
        return ""
