"""Generates glue: the C that unpacks a `struct opgauge_call`, and calls an entry's functions with their own types.

The glue calls through a table of addresses. So a compiler can't put its own `sqrtf` in the place of the one under test.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgauge.adapters.c.c_types import ElementType
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.functions import Argument, Elements, Function, Handle, Number, Pointer

HEADER = Path(__file__).with_name("opgauge_call.h")
# x86 passes a wide vector in a register only between functions that may use such registers.
_TARGET_OF_VECTOR = {32: "avx", 64: "avx512f"}
_PRELUDE = """\
#include "opgauge_call.h"

#define VALUE(n) (call->values[n])
#define AT(n) ((void *)((char *)VALUE(n).pointer + i * (size_t)VALUE(n).integer))
#define FAIL(function, code) do { if (!call->failed) call->failed = function, call->status = code; return; } while (0)
"""


def symbols_of(entries: Sequence[Entry]) -> list[str]:
    """In the order of the table `opgauge_functions`."""
    return list(dict.fromkeys(function.symbol for entry in entries for function in entry.functions))


def glue(entries: Sequence[Entry], is_linked: bool) -> str:
    """It defines `opgauge_entries`. If it `is_linked` with the kernels, the linker fills the table of addresses."""
    symbols = symbols_of(entries)
    vectors = {operand.type for entry in entries for operand in entry.operands if isinstance(operand, Elements)}
    lines = [_PRELUDE, *(_typedefs(type) for type in sorted(vectors, key=str) if type.lanes > 1)]
    lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif"]
    # Declared under names of our own, since a compiler knows the type of a function such as `expf`.
    lines += [f'void opgauge_symbol_{i}(void) __asm__("{name}");' for i, name in enumerate(symbols) if is_linked]
    addresses = ", ".join(f"opgauge_symbol_{i}" if is_linked else "0" for i in range(len(symbols)))
    lines += [f"void (*volatile opgauge_functions[])(void) = {{{addresses}}};", ""]
    for number, entry in enumerate(entries):
        lines += _EntryWriter(entry, symbols).steps(number)
    table = ", ".join(f"{{create_{i}, run_{i}, destroy_{i}}}" for i in range(len(entries)))
    lines += [f"struct opgauge_entry opgauge_entries[] = {{{table}}};", "#ifdef __cplusplus", "}", "#endif"]
    return "\n".join(lines) + "\n"


class _EntryWriter:
    def __init__(self, entry: Entry, symbols: Sequence[str]) -> None:
        self.entry = entry
        self.symbols = symbols
        self._positions = itertools.count()  # in the call's values, which are in the order of the entry's operands

    def steps(self, number: int) -> Iterator[str]:
        entry = self.entry
        created = ["call->is_created = 1;"]
        # Once the first function has made something, it must be destroyed, even if a later one fails.
        create = [line for function in entry.create for line in (*self._call(function), *created)] or created
        run = ["if (call->failed) return;", *self._call(entry.run)]
        destroy = ["if (!call->is_created) return;", "call->is_created = 0;"]
        destroy += [line for function in entry.destroy for line in self._call(function)]
        widths = [operand.type.bytes for operand in entry.run.operands if isinstance(operand, Elements)]
        target = _TARGET_OF_VECTOR.get(max(widths, default=0))
        for name, body in {"create": create, "run": run, "destroy": destroy}.items():
            attribute = f'__attribute__((target("{target}"))) ' if target and name == "run" else ""
            yield f"{attribute}static void {name}_{number}(struct opgauge_call *call) {{"
            yield from (f"    {line}" for line in body)
            yield "}\n"

    def _call(self, function: Function) -> list[str]:
        is_looped = function is self.entry.run and bool(self.entry.lanes)
        operands = [self._operand(operand, is_looped) for operand in function.operands]
        arguments = operands[: len(function.arguments)]
        call = f"function({', '.join(value for _, value in arguments)})"
        position = self.entry.functions.index(function) + 1
        if function.returns:
            result, destination = operands[-1]
            statements = [f"{destination} = {call};"]
            statements += [f"if (!call->handle) FAIL({position}, 0);"] * isinstance(function.returns, Handle)
        elif function.status:
            result = "int"
            is_failure = " && ".join(f"status != {code}" for code in function.success_codes) or "true"
            statements = [f"int status = {call};", f"if ({is_failure}) FAIL({position}, status);"]
        else:
            result = "void"
            statements = [f"{call};"]
        if is_looped:
            loop = f"for (size_t i = 0, count = call->count; i < count; i += {self.entry.lanes}) {{"
            statements = [loop, *(f"    {line}" for line in statements), "}"]
        body = [
            f"typedef {result} signature({', '.join(type for type, _ in arguments) or 'void'});",
            f"signature *function = (signature *)opgauge_functions[{self.symbols.index(function.symbol)}];",
            *statements,
        ]
        return [f"{{ /* {function.symbol} */", *(f"    {line}" for line in body), "}"]

    def _operand(self, operand: Argument, is_looped: bool) -> tuple[str, str]:
        """Its C type, and a C expression for it."""
        position = next(self._positions)
        value = f"VALUE({position})"
        moves = is_looped and isinstance(operand, Pointer | Elements) and operand.name in self.entry.looped
        address = f"AT({position})" if moves else f"{value}.pointer"
        match operand:
            case Handle(by_address=by_address):
                return ("void **", "&call->handle") if by_address else ("void *", "call->handle")
            case Elements(type=type) if type.lanes > 1:
                return _vector_name(type), f"*({_vector_name(type)}_in_memory *){address}"
            case Elements(type=type):
                return type.lane, f"*({type.lane} *){address}"
            case Number(type=type, is_list=False) if type != "string":
                return type, f"({type}){value}.{'real' if type in ('float', 'double') else 'integer'}"
        return "void *", f"{value}.pointer ? {address} : NULL" if moves else address


def _vector_name(type: ElementType) -> str:
    return f"vector_{type.name.strip('_')}"


def _typedefs(type: ElementType) -> str:
    """GCC and Clang pass such a vector as they pass the processor's own. In an array, it needn't be aligned."""
    name = _vector_name(type)
    return (
        f"typedef {type.lane} {name} __attribute__((vector_size({type.bytes})));\n"
        f"typedef {name} {name}_in_memory __attribute__((aligned(1), may_alias));\n"
    )
