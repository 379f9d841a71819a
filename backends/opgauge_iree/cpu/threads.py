"""Runs a loaded program on the calling thread, alone or beside a pool of helpers.

A call takes no lock. It borrows what it needs from a list of spares, and makes more if the list is empty. So neither a
signal handler nor a forked child can wait for something that an interrupted call has.
"""

import collections
import ctypes
import functools
import itertools
import operator
import os
from typing import Any

import iree.runtime as rt

from opgauge_iree.process import call_native, setting_up
from opgauge_iree.runtime import NO_RESULTS, Runtime

_ANCHOR_BYTES = 64
_POLLS = 500  # before the caller sleeps, since the last task usually ends sooner than a sleeping thread would wake
_SPIN_MICROSECONDS = 3000  # of an idle helper before it sleeps. Waking it would cost the next call 25 to 200 µs.

# A daemon thread, or a forked child, keeps some of IREE's objects to the end. The bindings would report each one.
rt._binding.disable_leak_checker()


class Pool:
    """An IREE device with that many worker threads. With none, it runs on the calling thread."""

    def __init__(self, workers: int) -> None:
        spin = 0 if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive" else _SPIN_MICROSECONDS
        rt.flags.parse_flags(f"--task_topology_group_count={workers}", f"--task_worker_spin_us={spin}")
        driver = rt._binding.create_hal_driver("local-task" if workers else "local-sync")  # not the cached one
        self.runtime = Runtime(driver.create_default_device())
        self.entry = "start" if workers else "main"
        self.anchor = self.runtime.allocate(_ANCHOR_BYTES).ref
        self.spares: dict[bytes, list[_Context]] = collections.defaultdict(list)
        self.is_inherited = False  # through a fork, which leaves its threads behind

    def arguments(self, block: int) -> Any:
        """What every dispatch takes first, given the address of its block."""
        arguments = rt.VmVariantList(4)
        arguments.push_ref(self.anchor)
        arguments.push_int(block)
        return arguments


_pools: dict[int, Pool] = {}


def pool_of(workers: int) -> Pool:
    with setting_up:  # IREE's flags are global
        if workers not in _pools:
            _pools[workers] = Pool(workers)
        return _pools[workers]


def _abandon_pools() -> None:
    """A child must never free its parent's pools: that would wait for threads and locks that it doesn't have."""
    for pool in _pools.values():
        pool.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    _pools.clear()


os.register_at_fork(after_in_child=_abandon_pools)


class _Context:
    """A program that is ready for one call at a time."""

    def __init__(self, pool: Pool, binary: bytes) -> None:
        runtime = pool.runtime
        with setting_up:
            module = rt.VmModule.copy_buffer(runtime.instance, binary)
            context = rt.VmContext(runtime.instance, [runtime.hal, module])
            self.invoke = functools.partial(context.invoke, module.lookup_function(pool.entry))
            self.finished = runtime.device.create_semaphore(0)  # it reaches each call's number when the helpers end
        self.numbers = itertools.count(1)


class Alone:
    """One dispatch on the calling thread. `block` is the address of its arguments."""

    def __init__(self, binary: bytes, block: int) -> None:
        self.pool = pool_of(0)
        self.binary = binary
        self.arguments = self.pool.arguments(block)
        self.spares = self.pool.spares[binary]

    def run(self) -> None:
        try:
            context = self.spares.pop()
        except IndexError:
            context = _Context(self.pool, self.binary)
        try:
            self._run_in(context)
        finally:
            self.spares.append(context)

    def _run_in(self, context: _Context) -> None:
        call_native(context.invoke, self.arguments, NO_RESULTS)


class WithHelpers(Alone):
    """The calling thread takes tasks too, beside a pool that is one smaller.

    If it slept instead, the system would often wake two workers on one core, and leave them there for milliseconds.
    """

    def __init__(self, binary: bytes, block: int, helpers: int, workers: int) -> None:
        super().__init__(binary, block)
        self.block = block
        self.helpers = helpers
        self.helper_pool = pool_of(workers)
        self.helper_spares = self.helper_pool.spares[binary]

    def _run_in(self, context: _Context) -> None:
        try:
            starter = self.helper_spares.pop()
        except IndexError:
            starter = _Context(self.helper_pool, self.binary)
        try:
            self._run_together(context, starter)
        finally:
            self.helper_spares.append(starter)

    def _run_together(self, own: _Context, starter: _Context) -> None:
        """Once the helpers have started, nothing may return before they end, or they would write to freed arrays.

        Python raises a signal's exception only between two bytecodes. So starting, working, polling and waiting are
        one iterator of native calls, which `list.extend` runs to its end with no bytecode in between.
        """
        number = next(starter.numbers)
        done = rt.HalFence.create_at(starter.finished, number)
        arguments = self.helper_pool.arguments(self.block)
        arguments.push_int(self.helpers)
        arguments.push_ref(done)
        work = [(starter.invoke, arguments, NO_RESULTS), (own.invoke, self.arguments, NO_RESULTS)]
        polls = itertools.islice(iter(starter.finished.query, number), _POLLS)
        steps = itertools.chain(itertools.starmap(operator.call, work), polls, map(operator.call, [done.wait]))
        taken: list[Any] = []
        try:
            call_native(taken.extend, steps)
        finally:
            if len(taken) == 1:  # the helpers started, and then IREE failed on this thread
                call_native(done.wait)
