"""`opgauge.locate`: which module of a model is at fault."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from opgauge.checking.api import check_quietly
from opgauge.checking.call import ExampleCall, identifier, leaves_of, map_leaves
from opgauge.checking.export import save_arrays
from opgauge.checking.libraries import gradient_mode, is_array, is_module, is_tensor, parameters_of_module, to_numpy
from opgauge.checking.session import Options
from opgauge.errors import SetupError, printable
from opgauge.isolation.guards import same_bits
from opgauge.spec.functions import describe_exception

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Status = Literal["identical", "pass", "fail", "no verdict"]

_WORST_FIRST: tuple[Status, ...] = ("fail", "no verdict", "pass", "identical")


@dataclass(frozen=True)
class Row:
    """One module. Its verdict is on its own code, since the modules inside it have rows of their own."""

    name: str
    type: str
    status: Status
    bound_used: float = 0
    reason: str = ""
    replay: Path | None = None


@dataclass(frozen=True, repr=False)
class Table:
    """The modules in the order in which they finish, so an inner one comes before the one around it."""

    rows: Sequence[Row]
    _recorded: Mapping[str, tuple[Any, Sequence[Arguments]]] = field(compare=False)

    @property
    def first(self) -> str | None:
        """The qualified name of the first innermost module at fault. That of the whole model is empty."""
        return next((row.name for row in self.rows if row.status == "fail"), None)

    def save_cases(self, name: str, folder: str | Path) -> list[Path]:
        """What each call of a module got, with its parameters, as files for a spec's `file`."""
        if name not in self._recorded:
            raise SetupError(f"no module called {name!r} has run")
        module, calls = self._recorded[name]
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = [Path(folder) / f"{identifier(name or 'model')}_{i}.npz" for i in range(len(calls))]
        for path, (arguments, keywords) in zip(paths, calls, strict=True):
            call = ExampleCall.of(module, arguments, keywords, parameters_of_module(module))
            save_arrays(path, {slot.name: slot.example for slot in call.slots})
        return paths

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        shown = [row for row in self.rows if row.status != "identical"]
        width = max((len(f"{row.name} ({row.type})") for row in shown), default=0)
        lines = []
        for row in shown:
            detail = row.reason if row.status != "pass" else f"{row.bound_used:.2f} of its bound"
            lines.append(f"{f'{row.name} ({row.type})':{width}}  {row.status:10}  {detail}")
            lines += [f"{'':{width}}  {'':10}  {row.replay}"] * bool(row.replay)
        counts = collections.Counter(row.status for row in self.rows)
        totals = ", ".join(f"{counts[status]} {status}" for status in _WORST_FIRST if counts[status])
        first = "no module is at fault" if self.first is None else f"first at fault: {self.first or 'the model itself'}"
        return "\n".join(map(printable, [*lines, f"{totals}; {first}"]))


def locate(
    good: Any, suspect: Any, inputs: Sequence[Any], *, keywords: Mapping[str, Any] | None = None, **contract: Any
) -> Table:
    """Give each module of `suspect` what its twin in `good` got, and judge it. It takes a contract's `precision`."""
    if not is_module(good) or not is_module(suspect):
        raise SetupError("locate takes two PyTorch modules")
    if not isinstance(inputs, tuple | list):
        raise SetupError(f"inputs must be a tuple of arguments, as in (x,), not {type(inputs).__name__}")
    options = replace(Options.of(contract), effort=0, shrink=0)
    with gradient_mode(False):
        seen = _record(good, (inputs, keywords or {}), "the good model")
        given = _converted((inputs, keywords or {}), _entry_like(good, suspect, (inputs, keywords or {})))
        own = _record(suspect, given, "the suspect")
        twins = dict(_in_types_of(suspect, good).named_modules())
        modules = dict(suspect.named_modules())
        # The good model's tensors, in the dtypes and on the devices in which the suspect has them.
        recorded = {
            name: list(map(_converted, calls, itertools.cycle(own[name])))
            for name, calls in seen.items()
            if name in own
        }
        rows: dict[str, Row] = {}
        for name, calls in recorded.items():
            inner = [other for other, row in rows.items() if _is_inside(other, name) and row.status != "no verdict"]
            with _replaced({modules[other]: twins[other] for other in inner}):
                found = [_judge(name, modules[name], twins[name], call, options) for call in calls]
            rows[name] = min(found, key=lambda row: (_WORST_FIRST.index(row.status), -row.bound_used))
    table = Table([*rows.values()], {name: (twins[name], calls) for name, calls in recorded.items()})
    if table.first is None and rows[""].status == "no verdict":
        row = next(row for row in table if row.status == "no verdict")
        raise SetupError(f"no verdict on {row.name or 'the model'}: {row.reason}")
    return table


def _judge(name: str, module: Any, twin: Any, call: Arguments, options: Options) -> Row:
    wanted = _result(twin, call)

    def without_extras(_: Any, arguments: Any, result: Any) -> Any:
        """Such as the weights of attention, which one implementation gives and another leaves as None."""
        if type(result) is not tuple or not wanted or type(wanted[0]) is not tuple or len(result) != len(wanted[0]):
            return result
        return tuple(None if other is None else part for part, other in zip(result, wanted[0], strict=True))

    with module.register_forward_hook(without_extras):
        if _are_identical(_values(wanted), _values(_result(module, call))):
            return Row(name, type(module).__name__, "identical")
        return _checked(name, module, twin, call, options)


def _checked(name: str, module: Any, twin: Any, call: Arguments, options: Options) -> Row:
    row = Row(name, type(module).__name__, "pass")
    # As inputs, parameters go into the replay file. But they replace the suspect's, so they must be equal already.
    own, others = (list(parameters_of_module(each).values()) for each in (twin, module))
    shares_parameters = not list(module.children()) and _are_identical(own, others)
    try:
        report = check_quietly(
            module, twin, *_copied(call), replace(options, parameters=shares_parameters), name=name or "model"
        )
    except SetupError as error:
        return replace(row, status="no verdict", reason=str(error))
    [result] = report.results
    if result.status != "fail":
        status: Status = "pass" if report else "no verdict"
        return replace(row, status=status, bound_used=result.share, reason=result.reason)
    command = report.findings[0].replay
    path = Path(command.split()[2]) if command else None
    return replace(row, status="fail", bound_used=result.share, reason=result.reason, replay=path)


def _record(model: Any, call: Arguments, what: str) -> dict[str, list[Arguments]]:
    """What each module gets, in the order in which they first finish."""
    started: dict[str, list[Arguments]] = collections.defaultdict(list)
    finished: dict[str, list[Arguments]] = {}
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():

            def before(_: Any, arguments: Any, keywords: Any, name: str = name) -> None:
                started[name].append(_copied((arguments, keywords)))

            def after(*_: Any, name: str = name) -> None:
                finished.setdefault(name, started[name])

            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(after))
        arguments, keywords = _copied(call)
        try:
            with _buffers_kept(model):
                model(*arguments, **keywords)
        except Exception as error:
            raise SetupError(f"{what} raised {describe_exception(error)}") from error
    return finished


def _result(module: Any, call: Arguments) -> list[Any]:
    """What it returns, and its inputs as it leaves them. That is empty if it raises, which a check will report."""
    arguments, keywords = _copied(call)
    try:
        with _buffers_kept(module):
            return [module(*arguments, **keywords), arguments, keywords]
    except Exception:
        return []


def _values(tree: Any) -> list[Any]:
    """All that a check would compare: tensors, NumPy arrays and plain numbers."""
    leaves = (np.asarray(leaf) if isinstance(leaf, float | int | np.generic) else leaf for leaf in leaves_of(tree))
    return [*filter(is_array, leaves)]


def _are_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    if not a or [(x.shape, x.dtype) for x in a] != [(y.shape, y.dtype) for y in b]:
        return False
    return all(map(same_bits, map(to_numpy, a), map(to_numpy, b)))


def _copied(call: Arguments) -> Arguments:
    """A module may write to its inputs, or append to a cache among them."""
    copied: Arguments = map_leaves(call, lambda leaf: leaf.clone() if is_tensor(leaf) else _copy_of_state(leaf))
    return copied


def _copy_of_state(leaf: Any) -> Any:
    return leaf if callable(leaf) else copy.deepcopy(leaf)


def _converted(call: Arguments, like: Arguments) -> Arguments:
    """Give each tensor the dtype and device that it has in `like`. Add any that only `like` has, such as a mask."""

    def convert(item: Any, other: Any) -> Any:
        if item is None and is_tensor(other):
            return other
        if is_tensor(item) and is_tensor(other):
            return item.to(
                other.device, other.dtype if item.is_floating_point() and other.is_floating_point() else None
            )
        if type(item) is dict and type(other) is dict:
            return {key: convert(part, other.get(key)) for key, part in item.items()}
        if type(item) in (tuple, list) and type(other) in (tuple, list):
            return type(item)(convert(part, other[i] if i < len(other) else None) for i, part in enumerate(item))
        return item

    converted: Arguments = convert(call, like)
    return converted


def _entry_like(good: Any, suspect: Any, call: Arguments) -> Arguments:
    """The model's inputs as the suspect takes them: they follow its first parameter as they do the good model's."""
    theirs, own = (next(model.parameters(), None) for model in (good, suspect))

    def follow(leaf: Any) -> Any:
        if not is_tensor(leaf) or theirs is None or own is None:
            return leaf
        return leaf.to(
            own.device if leaf.device == theirs.device else None, own.dtype if leaf.dtype == theirs.dtype else None
        )

    followed: Arguments = map_leaves(call, follow)
    return followed


def _in_types_of(suspect: Any, good: Any) -> Any:
    """A copy of the good model with the suspect's float types and devices, so that both round alike."""
    theirs = dict(suspect.named_parameters(remove_duplicate=False)) | dict(suspect.named_buffers())
    parameters = dict(good.named_parameters())
    converted = {}
    for name, tensor in (*parameters.items(), *good.named_buffers()):
        other = theirs.get(name, tensor)
        dtype = other.dtype if other.is_floating_point() and other.itemsize > 1 else tensor.dtype
        new = tensor.to(other.device, dtype)
        converted[id(tensor)] = type(tensor)(new) if name in parameters else new
    # A copy takes whatever its memo already has, so unchanged tensors are shared.
    return copy.deepcopy(good, converted)


@contextlib.contextmanager
def _buffers_kept(module: Any) -> Iterator[None]:
    """A norm that is in training updates its statistics at every call."""
    buffers = [(buffer, buffer.clone()) for part in module.modules() if part.training for buffer in part.buffers(False)]
    try:
        yield
    finally:
        for buffer, values in buffers:
            buffer.copy_(values)


@contextlib.contextmanager
def _replaced(twins: Mapping[Any, Any]) -> Iterator[None]:
    """Make each module call its twin for a while, so that its faults aren't blamed on the module around it."""
    own = {module: vars(module).get("forward") for module in twins}
    try:
        for module, twin in twins.items():
            module.forward = twin.forward
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})


def _is_inside(name: str, outer: str) -> bool:
    return not outer or name.startswith(f"{outer}.")
