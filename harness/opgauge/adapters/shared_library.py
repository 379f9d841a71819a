"""A shared library as a backend, through a YAML mapping of each symbol's arguments."""

import ctypes
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgauge.backend import Backend, Kernel
from opgauge.dtypes import DTYPES, Array, DType, name_of
from opgauge.errors import SetupError, unknown
from opgauge.spec.document import Node, parse, read_bytes
from opgauge.spec.grammar import Expression, expression, integer
from opgauge.spec.model import Attributes, Dims, Inputs, Operation, layouts_of

FORMAT = 1
MAPPING_SUFFIXES = (".yaml", ".yml")
_TYPES: dict[str, Any] = {
    **{f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "long": ctypes.c_long,
    "size_t": ctypes.c_size_t,
    "ptrdiff_t": ctypes.c_ssize_t,
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "string": ctypes.c_char_p,
}
_REFUSALS = {"invalid": ValueError, "unsupported": NotImplementedError}


@dataclass(frozen=True)
class _Symbol:
    function: Any
    dtypes: Sequence[str]  # any, if empty
    when: Expression | None
    arguments: Sequence[str | tuple[str, Expression]]  # an array's name, or a C type and a value
    status: Mapping[int, str]


def _read(path: Path) -> dict[str, Node]:
    return parse(read_bytes(path), str(path)).versioned(FORMAT).fields(("format", "library", "kernels"))


def library_of(mapping: Path) -> Path:
    return mapping.parent / _read(mapping)["library"].text()


class SharedLibrary(Backend):
    def __init__(self, path: Path) -> None:
        fields = _read(path)
        self.name, self.path = path.stem, library_of(path)
        try:
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise fields["library"].error(f"can't load it: {error}") from None
        self._entries = fields["kernels"].named()
        self._symbols: dict[str, list[_Symbol]] = {}

    def device(self) -> str:
        return f"host, through {self.path.name}"

    def supports(self, op: Operation) -> bool:
        return bool(self._symbols_of(op))

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _ForeignKernel(op, self._symbols_of(op), attributes)

    def _symbols_of(self, op: Operation) -> list[_Symbol]:
        if op.name not in self._symbols:
            entries = self._entries[op.name].items() if op.name in self._entries else []
            self._symbols[op.name] = [self._symbol(op, entry) for entry in entries]
        return self._symbols[op.name]

    def _symbol(self, op: Operation, node: Node) -> _Symbol:
        fields = node.fields(("symbol", "arguments"), ("dtype", "when", "status"))
        try:
            function = self._library[fields["symbol"].text()]
        except AttributeError:
            hint = 'C++ needs extern "C", and Rust #[no_mangle]'
            raise fields["symbol"].error(f"{self.path.name} has no {fields['symbol'].text()!r}; {hint}") from None
        arrays = [tensor.name for tensor in (*op.inputs, *op.outputs)]
        sizes = [e.name if isinstance(e, Dims) else e.text for tensor in op.inputs for e in tensor.shape]
        names = [*dict.fromkeys(sizes), *op.attributes, *op.dtypes, *(f"{name}_stride" for name in arrays)]
        arguments = [_argument(item, arrays, names) for item in fields["arguments"].items()]
        if missing := [output.name for output in op.outputs if output.name not in arguments]:
            raise fields["arguments"].error(f"the output {missing[0]} is not among them")
        codes = fields["status"].mapping() if "status" in fields else {}
        status = {integer(Node(code, n.place)): n.choice("status", ("ok", *_REFUSALS)) for code, n in codes.items()}
        function.restype = ctypes.c_int if status else None
        dtypes = [item.choice("dtype", op.case_dtypes) for item in fields["dtype"].items()] if "dtype" in fields else []
        if (
            not dtypes
            and len(op.case_dtypes) > 1
            and not any(isinstance(a, tuple) and {*a[1].names} & {*op.dtypes} for a in arguments)
        ):
            raise node.error(f"say which dtype {fields['symbol'].text()} takes: {', '.join(op.case_dtypes)}")
        return _Symbol(
            function, dtypes, expression(fields["when"], names) if "when" in fields else None, arguments, status
        )


def _argument(node: Node, arrays: Collection[str], names: Collection[str]) -> str | tuple[str, Expression]:
    type, *value = re.split(r"\s+", node.text("an array's name, or a C type and a value"), maxsplit=1)
    if not value:
        if type not in arrays:
            raise node.error(unknown("array", type, arrays) + "; a number needs its C type, as in 'size_t n'")
        return type
    if type not in _TYPES:
        raise node.error(unknown("C type", type, _TYPES))
    return type, expression(Node(value[0], node.place, node.key), names)


class _ForeignKernel(Kernel):
    def __init__(self, op: Operation, symbols: Sequence[_Symbol], attributes: Attributes) -> None:
        self.op, self.symbols, self.attributes = op, symbols, attributes

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        op = self.op
        scope = {name: a.default for name, a in op.attributes.items()} | op.bind(layouts_of(inputs), self.attributes)
        pointers = {}
        for tensor, array in zip((*op.inputs, *op.outputs), (*inputs, *out), strict=True):
            pointers[tensor.name] = ctypes.c_void_p(None if array is None else array.ctypes.data)
            if array is not None:
                if tensor.dtype in DTYPES and name_of(array.dtype) != tensor.dtype:  # C can't see this for itself
                    raise ValueError(f"{tensor.name} must be {tensor.dtype}")
                has_gaps = tensor.strided and array.ndim == 2 and array[:1].flags.c_contiguous and array.strides[0] > 0
                if not (array.flags.c_contiguous or has_gaps):
                    raise ValueError(f"{tensor.name} is not C-contiguous")
                width = array.shape[-1] if array.ndim else 1
                scope[f"{tensor.name}_stride"] = (
                    width if array.flags.c_contiguous else array.strides[0] // array.itemsize
                )
        dtype = op.case_dtype(scope)
        for symbol in self.symbols:
            if dtype in (symbol.dtypes or [dtype]) and (symbol.when is None or symbol.when(scope)):
                values = [pointers[a] if isinstance(a, str) else _convert(*a, scope) for a in symbol.arguments]
                return symbol, values, tuple(out), inputs
        raise NotImplementedError("the mapping has no symbol for this call")

    def call(self, arguments: Any) -> Any:
        symbol, values, out, _ = arguments
        code = symbol.function(*values)
        if symbol.status and (meaning := symbol.status.get(code, "ok" if code == 0 else "")) != "ok":
            raise _REFUSALS.get(meaning, RuntimeError)(f"{symbol.function.__name__} returned {code}")
        return out


def _convert(type: str, value: Expression, scope: Mapping[str, Any]) -> Any:
    given = value(scope)
    try:
        converted = _TYPES[type](given.encode() if type == "string" else given)
    except (TypeError, AttributeError):
        raise value.place.error(f"{value} is {given!r}, which is no {type}") from None
    if isinstance(given, int) and converted.value != given:  # ctypes would wrap it silently
        raise NotImplementedError(f"{value} is {given}, which doesn't fit in {type}")
    return converted


def load_shared_library(path: Path, options: Mapping[str, str]) -> Backend:
    if options:
        raise SetupError("a shared library's mapping takes no options")
    return SharedLibrary(path)
