"""A shared library as a backend, through a YAML mapping of each symbol's arguments."""

import ctypes
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgauge.backend import Backend, Kernel
from opgauge.contract import KEYS, Contract, read_contract
from opgauge.dtypes import DTYPES, Array, DType, name_of
from opgauge.errors import SetupError, unknown
from opgauge.spec.document import Node, Place, parse, read_bytes
from opgauge.spec.grammar import Expression, expression, integer
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of
from opgauge.staging import row_stride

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
    contract: Contract
    when: Expression | None  # a condition on strides, which only the call itself shows
    arguments: Sequence[str | tuple[str, Expression]]  # an array's name, or a C type and a value
    status: Mapping[int, str]


def _read(path: Path) -> dict[str, Node]:
    document = parse(read_bytes(path), str(path)).versioned(FORMAT)
    fields = document.fields(("format", "kernels"), ("library", "system_library"))
    if ("library" in fields) == ("system_library" in fields):
        raise document.error("expected either `library`, a file beside this one, or `system_library`, an installed one")
    return fields


def library_of(mapping: Path) -> Path | None:
    """None for a library of the system, which is the loader's to find."""
    fields = _read(mapping)
    return mapping.parent / fields["library"].text() if "library" in fields else None


class SharedLibrary(Backend):
    def __init__(self, path: Path) -> None:
        fields = _read(path)
        library = fields.get("library") or fields["system_library"]
        self.name = path.stem
        self.path = library_of(path.absolute()) or Path(library.text())
        try:
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise library.error(f"can't load it: {error}") from None
        self._entries = fields["kernels"].named()
        self._symbols: dict[str, list[_Symbol]] = {}

    def device(self) -> str:
        return f"host, through {self.path.name}"

    def supports(self, op: Operation) -> bool:
        return bool(self._symbols_of(op))

    def contract(self, op: Operation) -> Sequence[Contract]:
        return [symbol.contract for symbol in self._symbols_of(op)]

    def kernel_names(self) -> Mapping[str, Place | None]:
        return {name: node.place for name, node in self._entries.items()}

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _ForeignKernel(op, self._symbols_of(op), attributes)

    def _symbols_of(self, op: Operation) -> list[_Symbol]:
        if op.name not in self._symbols:
            entries = self._entries[op.name].items() if op.name in self._entries else []
            self._symbols[op.name] = [self._symbol(op, entry) for entry in entries]
        return self._symbols[op.name]

    def _symbol(self, op: Operation, node: Node) -> _Symbol:
        fields = node.fields(("symbol", "arguments"), ("dtype", "when", "status", *KEYS))
        try:
            function = self._library[fields["symbol"].text()]
        except AttributeError:
            hint = 'C++ needs extern "C", and Rust #[no_mangle]'
            raise fields["symbol"].error(f"{self.path.name} has no {fields['symbol'].text()!r}; {hint}") from None
        arrays = [tensor.name for tensor in (*op.inputs, *op.outputs)]
        names = [*op.names, *(f"{name}_stride" for name in arrays)]
        arguments = [_argument(item, arrays, names) for item in fields["arguments"].items()]
        codes = fields["status"].mapping() if "status" in fields else {}
        status = {integer(Node(code, n.place)): n.choice("status", ("ok", *_REFUSALS)) for code, n in codes.items()}
        function.restype = ctypes.c_int if status else None
        when = expression(fields["when"], names) if "when" in fields else None
        told = {name for argument in arguments if isinstance(argument, tuple) for name in argument[1].names}
        contract = _contract(op, node, fields, when, told, can_refuse="invalid" in status.values())
        passed = [*(a for a in arguments if isinstance(a, str)), *contract.in_place]
        for name in [name for name in contract.output_names(op) if name not in passed][:1]:
            raise fields["arguments"].error(f"the output {name} is not among them; `outputs` can name fewer")
        for name in [o.name for o in op.outputs if o.name in passed and o.name not in contract.output_names(op)][:1]:
            raise fields["arguments"].error(f"{name} is among them, but not among the `outputs`")
        return _Symbol(function, contract, when, arguments, status)


def _contract(
    op: Operation, node: Node, fields: Mapping[str, Node], when: Expression | None, told: set[str], can_refuse: bool
) -> Contract:
    """C sees only pointers, so it gets the layouts and the dtypes that its arguments have `told` it about."""
    declared = read_contract(fields, node.place, validates=can_refuse)
    declared.check(op)
    conditions = [*declared.where, *([when.text] if when and {*when.names} <= {*op.names} else [])]
    named = {name for condition in (*declared.conditions, *filter(None, [when])) for name in condition.names}
    if "dtype" in fields:
        dtypes = [item.choice("dtype", op.case_dtypes) for item in fields["dtype"].items()]
        conditions[:0] = [f"{variable} in {dtypes}" for variable in list(op.dtypes)[:1]]
    elif len(op.case_dtypes) > 1 and not (told | named) & {*op.dtypes}:
        raise node.error(f"say which dtype {fields['symbol'].text()} takes: {', '.join(op.case_dtypes)}")
    strided = [tensor.name for tensor in (*op.inputs, *op.outputs) if f"{tensor.name}_stride" in told]
    is_contiguous = declared.layouts == "contiguous"
    return replace(
        declared,
        where=conditions,
        layouts="contiguous",
        row_strides=() if is_contiguous else strided,
        mixed_dtypes=all(tensor.name in told | named for tensor in op.inputs if tensor.also),
    )


def _argument(node: Node, arrays: Collection[str], names: Collection[str]) -> str | tuple[str, Expression]:
    type, *value = re.split(r"\s+", node.text("an array's name, or a C type and a value"), maxsplit=1)
    if not value:
        if type not in arrays:
            raise node.error(unknown("array", type, arrays) + "; a number needs its C type, as in 'size_t n'")
        return type
    if type.removesuffix("[]") not in _TYPES:
        raise node.error(unknown("C type", type.removesuffix("[]"), _TYPES))
    return type, expression(Node(value[0], node.place, node.key), names)


class _ForeignKernel(Kernel):
    def __init__(self, op: Operation, symbols: Sequence[_Symbol], attributes: Attributes) -> None:
        self.op, self.symbols, self.attributes = op, symbols, attributes

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        op = self.op
        scope = {name: a.default for name, a in op.attributes.items()} | op.bind(layouts_of(inputs), self.attributes)
        for tensor, array in zip(op.inputs, inputs, strict=True):
            # C can't see this for itself.
            if (
                array is not None
                and tensor.dtype in DTYPES
                and name_of(array.dtype) not in (tensor.dtype, *tensor.also)
            ):
                raise ValueError(f"{tensor.name} must be {tensor.dtype}")
        for symbol in self.symbols:
            if symbol.contract.unmet(op, scope):
                continue
            arrays = dict(zip((tensor.name for tensor in op.inputs), inputs, strict=True))
            arrays |= zip(symbol.contract.output_names(op), out, strict=True)
            scope |= {f"{name}_stride": row_stride(array) for name, array in arrays.items() if array is not None}
            if symbol.when is None or symbol.when(scope):
                values = [_pointer(arrays[a]) if isinstance(a, str) else _convert(*a, scope) for a in symbol.arguments]
                return symbol, values, tuple(out), inputs
        raise NotImplementedError("the mapping has no symbol for this call")

    def call(self, arguments: Any) -> Any:
        symbol, values, out, _ = arguments
        code = symbol.function(*values)
        if symbol.status and (meaning := symbol.status.get(code, "ok" if code == 0 else "")) != "ok":
            raise _REFUSALS.get(meaning, RuntimeError)(f"{symbol.function.__name__} returned {code}")
        return out


def _pointer(array: Array | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def _convert(type: str, value: Expression, scope: Mapping[str, Any]) -> Any:
    given = value(scope)
    if not type.endswith("[]"):
        return _convert_one(type, given, value)
    if not isinstance(given, tuple):
        raise value.place.error(f"{value} is {given!r}, which is no list")
    return (_TYPES[type[:-2]] * len(given))(*(_convert_one(type[:-2], item, value) for item in given))


def _convert_one(type: str, given: Any, value: Expression) -> Any:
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
