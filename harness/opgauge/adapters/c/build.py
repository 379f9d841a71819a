"""Runs a mapping's compiler. What it builds is cached until a file that went into it changes.

Each crash of a kernel starts a new worker, and compiling for each would take too long.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from opgauge.adapters.c.glue import HEADER
from opgauge.adapters.c.mapping import MappingFile
from opgauge.errors import SetupError
from opgauge.files import write_atomically

# The file name that our own C gets in debug information. No such file exists, so gdb and reports skip its frames.
GENERATED_FILE = "opgauge-generated.c"
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PATH")
_SHOWN_LINES = 20  # of a compiler's complaint


def cache_folder() -> Path:
    folder = Path(os.environ.get("OPGAUGE_CACHE_DIR") or platformdirs.user_cache_dir("opgauge")).absolute() / "c"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"can't build in {folder}: {error.strerror}; OPGAUGE_CACHE_DIR can name another") from None
    return folder


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:24]


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """One process at a time. The system releases the lock if its holder dies."""
    with (cache_folder() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Toolchain:
    """Commands run in the mapping's folder, so that the paths among its flags start there."""

    def __init__(self, mapping: MappingFile, extra_flags: Sequence[str] = ()) -> None:
        self.mapping = mapping
        self._blamed = mapping.fields.get("compiler", mapping.code)
        compiler = mapping.words("compiler") or ["cc"]
        flags = mapping.words("flags")
        optimization = [] if any(word.startswith("-O") for word in (*compiler, *flags)) else ["-O2"]
        self._command = [*compiler, *optimization, "-g", "-fPIC", *flags, *extra_flags]

    def compile_sources(self) -> list[Path]:
        for source in self.mapping.sources:
            if not source.is_file():
                raise self.mapping.code.error(f"there is no file {source}")
        return [self._make(f"compile {source.name}", ["-c", str(source)], ".o") for source in self.mapping.sources]

    def compile_ours(self, text: str) -> Path:
        """The mapping's flags choose the processor and its conventions, but their warnings aren't meant for us."""
        source = cache_folder() / f"{digest(text.encode())}.c"
        with locked(source.name):
            if not source.exists():
                write_atomically(source, f'#line 1 "{GENERATED_FILE}"\n{text}')
        flags = ["-w", "-fno-fast-math", "-fvisibility=default", f"-I{HEADER.parent}"]
        return self._make("compile the code that calls the kernels", [*flags, "-c", str(source)], ".o")

    def link(self, inputs: Sequence[Path | str], suffix: str) -> Path:
        """`--trace` makes the linker list the files that it reads."""
        arguments = [*map(str, inputs), *self.mapping.words("link_flags"), "-lm", "-Wl,--trace"]
        return self._make(f"link {self.mapping.code_name}", arguments, suffix)

    def _make(self, what: str, arguments: Sequence[str], suffix: str) -> Path:
        """The result is named by a hash of its content, since a process loads each library name only once."""
        command = [*self._command, *arguments]
        program = self._program()
        key = digest(repr([self.mapping.folder, program, command, *map(os.environ.get, _SEARCH_PATHS)]).encode())
        stem = cache_folder() / key
        with locked(key):
            if product := _still_current(stem.with_suffix(".json")):
                return product
            started = time.time_ns()
            read = [program, *self._run(what, command, stem)]
            made = stem.with_suffix(".partial")
            product = stem.with_name(digest(made.read_bytes()) + suffix)
            if product.exists():
                made.unlink()
            else:
                made.replace(product)
            if all(path.stat().st_ctime_ns < started for path in read):  # A file edited meanwhile must build again.
                stamps = {str(path): _stamp(path) for path in (*read, product)}
                write_atomically(stem.with_suffix(".json"), json.dumps({"product": str(product), "stamps": stamps}))
        return product

    def _program(self) -> Path:
        name = self._command[0]
        if not (found := shutil.which(self.mapping.folder / name if "/" in name else name)):
            hint = "; write each argument as an item of a list" * (" " in name)
            raise self._blamed.error(f"this needs a C compiler, and there is no program {name!r}{hint}")
        return Path(found)

    def _run(self, what: str, command: Sequence[str], stem: Path) -> list[Path]:
        """Gives the files that the command read."""
        rule = stem.with_suffix(".d")
        outputs = ["-o", str(stem.with_suffix(".partial")), *(["-MD", "-MF", str(rule)] if "-c" in command else [])]
        done = subprocess.run(
            [*command, *outputs], cwd=self.mapping.folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode or not stem.with_suffix(".partial").exists():
            complaint = done.stderr.decode(errors="replace").splitlines()[:_SHOWN_LINES]
            raise self._blamed.error("\n".join([f"can't {what}:", *complaint, f"the command: {shlex.join(command)}"]))
        if rule.exists():
            names = _prerequisites(os.fsdecode(rule.read_bytes()))
            rule.unlink()
        else:  # A member of an archive is listed as `archive(member)`.
            names = [re.sub(r"\([^(]*\)$", "", line) for line in os.fsdecode(done.stdout).splitlines()]
        return [path for name in dict.fromkeys(names) if (path := self.mapping.folder / name).is_file()]


def _prerequisites(rule: str) -> list[str]:
    """The file names in a rule that a compiler wrote for `make`."""
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " "))
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def _stamp(path: Path) -> list[int]:
    """Changes when the file does. It has ctime, since `cp -p` and `tar` set mtime back."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def _still_current(record: Path) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        stored = json.loads(record.read_bytes())
        if all(_stamp(Path(name)) == stamp for name, stamp in stored["stamps"].items()):
            return Path(stored["product"])
    return None
