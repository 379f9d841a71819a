"""Reads what came back from an export's cases: the checker's log, or a file of arrays."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from opgauge.backend import BadOutputs, checked_output
from opgauge.dtypes import Array, is_native
from opgauge.errors import SetupError
from opgauge.export.folder import Export, StoredCase
from opgauge.faults import Fault
from opgauge.isolation.record import Observation
from opgauge.saved_tensors import tensors_in

_PREFIX = b"opgauge: "


def read_returned(export: Export, paths: Sequence[Path]) -> dict[int, list[Observation]]:
    """By the number of the case. One that ran several times, as on a board that restarts, is judged each time."""
    seen = collections.defaultdict(list)
    for path in paths:
        read = _in_arrays if path.suffix.lower() in (".npz", ".safetensors") else _in_log
        found = list(read(export, path))
        if not found:
            raise SetupError(f"{path} has no output of any case; `opgauge judge --help` says what it should hold")
        for number, observation in found:
            seen[number].append(observation)
    return dict(seen)


def _in_arrays(export: Export, path: Path) -> Iterator[tuple[int, Observation]]:
    saved = tensors_in(path)
    for number, case in enumerate(export.cases):
        given = {name: saved[key].load()[0] for name in case.outputs if (key := f"{number}.{name}") in saved}
        if not given:
            continue
        try:
            outputs = [checked_output(name, _as_type(given.get(name), a), a) for name, a in case.outputs.items()]
            yield number, Observation(outputs)
        except BadOutputs as bad:
            yield number, Observation(faults=[Fault("type", str(bad))])


def _as_type(array: Array | None, wanted: Array) -> Array | None:
    """A type that NumPy lacks may come as its bits, as the inputs do."""
    is_bits = array is not None and not is_native(wanted.dtype) and array.dtype == f"u{wanted.itemsize}"
    return array.view(wanted.dtype) if array is not None and is_bits else array


def _in_log(export: Export, path: Path) -> Iterator[tuple[int, Observation]]:
    """Whatever else the board prints is passed over, and so is a time stamp before a line."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    runs: list[list[bytes]] = []
    for line in (line.partition(_PREFIX)[2] for line in text.splitlines() if _PREFIX in line):
        if line.startswith(b"case "):
            runs.append([])
        if runs:
            runs[-1].append(line)
    for first, *lines in runs:
        if not (start := re.match(rb"case (\d+) of (\w+) ", first)):
            raise SetupError(f"{path} is damaged, in the line {first.decode(errors='replace')!r}")
        number = int(start[1])
        if start[2].decode() != export.id or number >= len(export.cases):
            raise SetupError(f"{path} comes from another export; build the firmware with this one's files")
        case = export.cases[number]
        ends = [i for i, line in enumerate(lines) if re.fullmatch(rb"(pass|FAIL|unchecked) \d+", line)]
        if not ends:
            reason = "the log stops during this case: the kernel crashed or hung, or the log was cut short"
            yield number, Observation(faults=[Fault("crash", reason)], is_fatal=True)
        elif _checksum([first, *lines[: ends[0]]]) != int(lines[ends[0]].split()[1]):
            raise SetupError(f"{path} is damaged: characters were lost or changed in {case.id}")
        else:
            yield number, _observation(case, [line.decode() for line in lines[: ends[0]]], path)


def _checksum(lines: Sequence[bytes]) -> int:
    """As opgauge_check.c computes it."""
    total = 2166136261
    for byte in b"".join(_PREFIX + line + b"\n" for line in lines):
        total = (total ^ byte) * 16777619 & 0xFFFFFFFF
    return total


def _observation(case: StoredCase, lines: Sequence[str], path: Path) -> Observation:
    faults = []
    contents: dict[str, bytearray] = collections.defaultdict(bytearray)
    for line in lines:
        if fault := re.fullmatch(r"fault (\w+): (.*)", line):
            faults.append(Fault(fault[1], fault[2], is_stray_write=fault[1] == "overrun"))
        elif output := re.fullmatch(r"output (\w+) (\w*)", line):
            contents[output[1]] += bytes.fromhex(output[2])
    if any(fault.kind == "error" for fault in faults):
        return Observation(faults=faults)
    if any(name not in contents or len(contents[name]) != blank.nbytes for name, blank in case.outputs.items()):
        raise SetupError(f"{path} lacks the outputs of {case.id}; call the checker with `with_outputs` true")
    outputs = [np.frombuffer(contents[name], a.dtype).reshape(a.shape) for name, a in case.outputs.items()]
    return Observation(outputs, faults=faults)
