"""Python functions that a spec names: references, checks and input distributions."""

import functools
import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from opgauge.errors import Mismatch, SetupError
from opgauge.spec.document import Node, Place
from opgauge.user_imports import import_file

_OWN_FRAMES = (str(Path(__file__).parents[1]), "<frozen ", str(Path(importlib.__file__).parent))


def describe_exception(error: BaseException) -> str:
    """One line: the exception, and the innermost place in its author's code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_OWN_FRAMES)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    try:
        message = " ".join(str(error).split())[:500]
    except Exception:  # Its `__str__` is the user's code too.
        message = ""
    return f"{type(error).__name__}{': ' if message else ''}{message}{where}"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Since Python 3.14, an annotation may name what only a type checker imports, so evaluating it can fail."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature_of(function).parameters.values())


def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return (_known_parameters if inspect.isfunction(function) else _parameters)(function)  # An object may have no hash.


def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(signature_of(function).parameters)
    except (ValueError, TypeError):  # compiled functions may not tell
        return frozenset()


_known_parameters = functools.lru_cache(1024)(_parameters)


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
