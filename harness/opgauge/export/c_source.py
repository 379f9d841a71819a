"""Exported cases as C: constant tables for opgauge_check.c, and the glue that calls the mapping's functions."""

import ctypes
import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.adapters.c import glue
from opgauge.adapters.c.calls import BoundCall, bind_entry, number_fields
from opgauge.adapters.c.functions import Argument, Number
from opgauge.adapters.c.mapping import MappingFile
from opgauge.dtypes import Array, is_float
from opgauge.export.choice import WORD_BITS, ExportedCase

_FIXED_FILES = (glue.HEADER, *(Path(__file__).with_name(f"opgauge_check.{suffix}") for suffix in "hc"))


def c_files(cases: Sequence[ExportedCase], mapping: MappingFile, export_id: str) -> dict[str, str]:
    """The text of each C file of an export, by its name."""
    text = _Tables(cases, mapping).text(export_id)
    return {path.name: path.read_text() for path in _FIXED_FILES} | {"opgauge_cases.c": text}


class _Tables:
    def __init__(self, cases: Sequence[ExportedCase], mapping: MappingFile) -> None:
        self._cases = [(case, case.call) for case in cases if case.call]
        self._inits = [bind_entry(entry, {}, {}, WORD_BITS) for entry in mapping.init]
        self._entries = [*dict.fromkeys(call.entry for _, call in self._cases), *mapping.init]
        self._definitions: list[str] = []

    def text(self, export_id: str) -> str:
        plans = [case.memory for case, _ in self._cases]
        alignment = max(plan.alignment for plan in plans)
        cases = [self._case(case, call) for case, call in self._cases]
        inits = [_struct(self._call(call.entry.run.symbol, call, {}), 0, 0) for call in self._inits]
        parts = [
            "/* Written by `opgauge export`. */",
            '#include "opgauge_check.h"',
            glue.glue(self._entries, is_linked=True),
            f"uint8_t opgauge_memory[{max(plan.size for plan in plans)}] __attribute__((aligned({alignment})));",
            f'const char opgauge_export_id[] = "{export_id}";',
            *self._definitions,
            f"const struct opgauge_case opgauge_cases[] = {_rows(cases)};",
            f"const struct opgauge_case opgauge_inits[] = {_rows([*inits, '{0}'])};",
            f"const size_t opgauge_case_count = {len(cases)};",
        ]
        return "\n".join(parts) + "\n"

    def _case(self, case: ExportedCase, call: BoundCall) -> str:
        offsets = case.memory.offsets
        in_place = case.fitted.contract.in_place
        buffers = []
        for name, array in call.arrays.items():
            if array is not None and name not in in_place:
                content = self._bytes(array) if name in case.inputs else 0
                buffers.append(
                    _struct(_string(name), offsets[name], array.nbytes, content, int(name in in_place.values()))
                )
        outputs = [self._output(case, name, offsets[name]) for name in case.outputs]
        places = {id(array): offsets[name] for name, array in call.arrays.items() if array is not None}
        return _struct(
            self._call(case.fitted.case.id, call, places),
            self._define("struct opgauge_buffer", _rows([*buffers, "{0}"])),
            self._define("struct opgauge_output", _rows([*outputs, "{0}"])),
        )

    def _call(self, name: str, call: BoundCall, places: dict[int, int]) -> str:
        """The first fields of a `struct opgauge_case`. `places` has the offset of each array, by its identity."""
        values = [self._value(*pair, places) for pair in zip(call.entry.operands, call.values, strict=True)]
        table = self._define("struct opgauge_value", _rows(values)) if values else 0
        return f"{_string(name)}, {self._entries.index(call.entry)}, {call.count}, {table}"

    def _value(self, operand: Argument, value: Any, places: dict[int, int]) -> str:
        if isinstance(value, np.ndarray):
            return _struct(f"opgauge_memory + {places[id(value)]}", value.itemsize, 0)
        if not isinstance(value, ctypes.Array):
            return _struct(0, *map(_number, number_fields(value)))
        assert isinstance(operand, Number)
        if operand.type == "string":
            return _struct(f"(void *){_string(value.value.decode())}", 0, 0)
        items = [f"({operand.type}){_number(item)}" for item in value] or ["0"]
        return _struct(f"(void *){self._define(operand.type, _struct(*items))}", 0, 0)

    def _output(self, case: ExportedCase, name: str, offset: int) -> str:
        blank = case.outputs[name]
        place = f"{_string(name)}, {offset}, {blank.size}, {blank.itemsize}"
        if not (intervals := case.intervals.get(name)):
            return _struct(place, 0, 0, 0, 0, 0, 0, 0, 0)
        sign = 0 if blank.dtype.kind == "u" else 1 << 8 * blank.itemsize - 1
        infinity = np.array(np.inf).astype(blank.dtype).tobytes() if is_float(blank.dtype) else b""
        bits = f"{sign:#x}u, {int.from_bytes(infinity, 'little'):#x}u"
        others = (intervals.other_at, intervals.other_low, intervals.other_high)
        other_tables = [self._bytes(array) if array.size else 0 for array in others]
        ends = f"{self._bytes(intervals.low)}, {self._bytes(intervals.high)}"
        return _struct(place, bits, ends, intervals.other_at.size, *other_tables)

    def _bytes(self, array: Array) -> str:
        content = array.tobytes() or b"\0"  # C has no empty arrays.
        lines = (",".join(map(str, content[at : at + 28])) for at in range(0, len(content), 28))
        return self._define("uint8_t", _rows(lines))

    def _define(self, type: str, initializer: str) -> str:
        """Gives the name of a new constant array."""
        name = f"table_{len(self._definitions)}"
        self._definitions.append(f"static const {type} {name}[] = {initializer};")
        return name


def _struct(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _rows(rows: Iterable[str]) -> str:
    return "{\n" + textwrap.indent(",\n".join(rows), "    ") + "\n}"


def _string(text: str) -> str:
    """A C string literal. All but plain characters are octal escapes, so that a user's text can't become code."""
    characters = (
        chr(b) if chr(b).isascii() and (chr(b).isalnum() or chr(b) in "_/:.+- ") else f"\\{b:03o}"
        for b in text.encode()
    )
    return f'"{"".join(characters)}"'


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value)) if abs(value) < 2**63 else f"(int64_t){value % 2**64}u"
    if math.isnan(value):
        return '__builtin_nan("")'
    return value.hex() if math.isfinite(value) else f"{'-' * (value < 0)}__builtin_inf()"
