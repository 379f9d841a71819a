"""Arguments with names. A planner puts slots and numbers in a record, and its kernel gets a dataclass of values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    kind: Callable[..., Any]
    fields: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Fixed:
    """An argument that is compiled into the program, so that the kernel gets the Python object itself."""

    value: Any


def record(kind: Callable[..., Any], **fields: Any) -> Record:
    return Record(kind, tuple(fields.items()))


def leaves(argument: Any) -> Iterator[Any]:
    """The parts of an argument that are passed at run time."""
    if isinstance(argument, Record):
        for _, field in argument.fields:
            yield from leaves(field)
    elif argument is not None and not isinstance(argument, Fixed):
        yield argument


def with_leaves(argument: Any, change: Callable[[Any], Any]) -> Any:
    """The same argument, with each of its leaves changed."""
    if isinstance(argument, Record):
        return Record(argument.kind, tuple((name, with_leaves(field, change)) for name, field in argument.fields))
    return argument if argument is None or isinstance(argument, Fixed) else change(argument)


def built(argument: Any) -> Any:
    """What the kernel gets."""
    if isinstance(argument, Record):
        return argument.kind(**{name: built(field) for name, field in argument.fields})
    return argument.value if isinstance(argument, Fixed) else argument
