"""Gets a driver to where it runs, starts it there, and carries its bytes. A runner is a command such as QEMU or ssh."""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from opgauge.adapters.c import binaries
from opgauge.adapters.c.build import cache_folder, digest, locked
from opgauge.adapters.c.mapping import FOLDER_MARK, MappingFile
from opgauge.errors import SetupError

MARK = b"\0opgauge"
_PROBE = bytes(range(256))
_LONGEST_BANNER = 1 << 16  # what a login may print before the driver starts
_KEPT_OUTPUT = 2000  # bytes
_ENDING_SECONDS = 2


class Disconnected(Exception):
    """The driver or its runner is gone, or sent something that makes no sense."""


class Connection:
    """A running driver that has answered its greeting."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe)
        self._requests = cast(io.BufferedWriter, self._process.stdin)
        self._replies = cast(io.BufferedReader, self._process.stdout)
        self._output = _Output(cast(io.BufferedReader, self._process.stderr))
        try:
            self.word_bits = self._greet()
        except Disconnected as lost:
            self.close()
            raise Disconnected(f"{lost}\n{self._output.latest.decode(errors='replace')}".strip()) from None
        self._output.is_passed_on = True

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        try:
            self._requests.writelines(parts)
            self._requests.flush()
        except OSError:
            raise self._ending() from None

    def receive(self, size: int) -> bytes:
        if len(data := self._replies.read(size)) < size:
            raise self._ending()
        return data

    def close(self) -> None:
        """Close the driver's input first, which ends it. Killing ssh or adb alone could leave it running."""
        for stream in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                stream.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_ENDING_SECONDS)
        self._process.kill()
        self._process.wait()
        self._output.join(_ENDING_SECONDS)

    def _greet(self) -> int:
        banner = b""
        while not banner.endswith(MARK):
            if len(banner) > _LONGEST_BANNER:
                raise Disconnected("it prints something other than the driver's answer")
            if not (byte := self._replies.read(1)):
                raise Disconnected(f"{self._ending()}\n{banner[-_KEPT_OUTPUT:].decode(errors='replace')}".strip())
            banner += byte
        self.send([_PROBE])  # only now, since a terminal would take one of these bytes for Ctrl-C
        if self.receive(len(_PROBE)) != _PROBE:
            raise Disconnected("it changes the bytes that pass through it")
        if (word_bits := int.from_bytes(self.receive(8), "little")) not in (32, 64):
            raise Disconnected("its processor is big-endian, which is not supported")
        return word_bits

    def _ending(self) -> Disconnected:
        self.close()
        return Disconnected(f"the runner ended with status {self._process.returncode}")


class _Output(threading.Thread):
    """Reads what the runner and the kernels print. Once all is running, that goes on to our own standard error."""

    def __init__(self, stream: io.BufferedReader) -> None:
        super().__init__(daemon=True)
        self.stream = stream
        self.latest = b""
        self.is_passed_on = False
        self.start()

    def run(self) -> None:
        with self.stream:
            while text := os.read(self.stream.fileno(), 1 << 16):
                self.latest = (self.latest + text)[-_KEPT_OUTPUT:]
                if self.is_passed_on:
                    with contextlib.suppress(OSError):
                        os.write(2, text)


def package(driver: Path, library: Path | None) -> Path:
    """A folder with the driver and the shared `library` that it needs. Its name changes with anything in it."""
    name = "opgauge-" + digest(driver.name.encode(), library.read_bytes() if library else b"")
    folder = cache_folder() / name
    with locked(name):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            shutil.copy(driver, partial / "driver")
            if library:
                shutil.copyfile(library, partial / Path(binaries.soname_of(library) or library).name)
            partial.rename(folder)
    return folder


def connect(mapping: MappingFile, folder: Path) -> Connection:
    """Start the driver in a `package`. It is copied over only if it isn't there from an earlier time."""
    if not mapping.copy:
        return _start(mapping, folder, str(folder))
    there = f"{mapping.copied_to}/{folder.name}"
    receipt = cache_folder() / f"{digest(repr([mapping.copy, mapping.runner, there]).encode())}.copied"
    with locked(receipt.name):  # A program that is running can't be written to.
        if receipt.exists():
            with contextlib.suppress(SetupError):  # The board may have been wiped since.
                return _start(mapping, folder, there)
            receipt.unlink()
        _copy(mapping, folder)
        receipt.touch()
        return _start(mapping, folder, there)


def _start(mapping: MappingFile, folder: Path, there: str) -> Connection:
    command = [*mapping.runner, f"{there}/driver"]
    blamed = mapping.fields.get("runner", mapping.code)
    try:
        return Connection(command, mapping.folder)
    except OSError as error:
        raise blamed.error(f"can't start {command[0]!r}: {error.strerror}") from None
    except Disconnected as lost:
        built = f"the driver is built for {binaries.processor_of(folder / 'driver')}"
        raise blamed.error(f"the driver didn't start: {lost}\nthe command: {shlex.join(command)}\n{built}") from None


def _copy(mapping: MappingFile, folder: Path) -> None:
    command = [word.replace(FOLDER_MARK, str(folder)) for word in mapping.copy]
    blamed = mapping.fields["copy"]
    try:
        done = subprocess.run(command, cwd=mapping.folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise blamed.error(f"can't start {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        said = (done.stdout + done.stderr)[-_KEPT_OUTPUT:].decode(errors="replace").strip()
        raise blamed.error(f"{shlex.join(command)} ended with status {done.returncode}\n{said}")
