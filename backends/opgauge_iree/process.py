"""Keeps a fork, and Python's exit, from catching another thread in the middle of IREE's code."""

import atexit
import logging  # noqa: F401 - its fork hook must run after ours, since a thread that holds `setting_up` may need its lock
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

# Held while importing, compiling and loading. Those take locks and pipes that a child would inherit and nobody would
# release, so a fork waits for them to end.
setting_up = threading.RLock()
_exiting_thread: int | None = None


def _renew_lock() -> None:
    setting_up._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(before=setting_up.acquire, after_in_parent=setting_up.release, after_in_child=_renew_lock)


def call_native(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of IREE's functions that release the GIL.

    Python ends a daemon thread that asks for the GIL during its exit, and inside IREE's bindings that aborts the
    process. So the exit waits for the calls that have begun, and any later one stops here.
    """
    if _exiting_thread and _exiting_thread != threading.get_ident():
        _sleep_forever()
    return function(*arguments)


def _sleep_forever() -> None:
    threading.Event().wait()


def _is_in_native_call(frame: FrameType) -> bool:
    functions = {caller.f_code for caller, _ in traceback.walk_stack(frame)}
    return call_native.__code__ in functions and _sleep_forever.__code__ not in functions


class _LastAtExit:
    """Python drops this once all exit handlers have run. Until then, any of them may still need a thread's call."""

    def __del__(self) -> None:
        global _exiting_thread
        setting_up.acquire()
        _exiting_thread = threading.get_ident()
        while any(map(_is_in_native_call, sys._current_frames().values())):
            time.sleep(0.001)


atexit.register(id, _LastAtExit())
