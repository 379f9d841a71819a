"""Python functions that a spec names: references, checks and input distributions."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from opgauge.errors import Mismatch, SetupError
from opgauge.spec.document import Node, Place

_OWN_FRAMES = (str(Path(__file__).parents[1]), "<frozen ", str(Path(importlib.__file__).parent))


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Import a Python file that needs no packaging. It can import the files beside it."""
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # a file called numpy.py must not replace NumPy
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    # Not through the bytecode cache, which misses an edit that keeps the size within one second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def describe_exception(error: BaseException) -> str:
    """One line: the exception, and the innermost place in its author's code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_OWN_FRAMES)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    message = " ".join(str(error).split())[:500]
    return f"{type(error).__name__}{': ' if message else ''}{message}{where}"


@functools.cache
def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(function).parameters)
    except ValueError:  # compiled functions may not tell
        return frozenset()


@dataclass(frozen=True)
class Function:
    """`package.module:name`, or `file.py:name` beside the spec. Imported on first use."""

    module: str | Path
    name: str
    place: Place

    @classmethod
    def read(cls, node: Node) -> Self:
        match = re.fullmatch(r"(.+?)\s*:\s*(\w+)", node.text("module:function or file.py:function"))
        if not match:
            raise node.expected("module:function or file.py:function")
        module = (Path(node.place.file).parent / match[1]).absolute() if match[1].endswith(".py") else match[1]
        return cls(module, match[2], node.place)

    def __str__(self) -> str:
        return f"{Path(self.module).name}:{self.name}"

    def load(self) -> Callable[..., Any]:
        try:
            name = self.module
            module = import_file(name) if isinstance(name, Path) else importlib.import_module(name)
            function: Callable[..., Any] = getattr(module, self.name)
        except (Exception, SystemExit) as error:
            raise self.place.error(f"can't load {self}: {describe_exception(error)}") from None
        return function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.load()(*arguments, **keywords)
        except (Mismatch, SetupError):
            raise
        except (Exception, SystemExit) as error:
            raise self.place.error(f"{self} raised {describe_exception(error)}") from error
