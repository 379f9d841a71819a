"""Calls of our CPU kernels under signals, forks and Python's exit. Each scenario runs in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import faulthandler, glob, os, signal, sys, threading, time
import numpy as np, opgauge
faulthandler.dump_traceback_later(100, exit=True)
exp = opgauge.kernel("iree-cpu:threads=3", "exp")
x = np.zeros(1 << 20, np.float32)

def keep_calling(size):
    def calls():
        while True:
            exp(x[:size])
    threading.Thread(target=calls, daemon=True).start()

def in_a_child(function):
    faulthandler.cancel_dump_traceback_later()  # its thread would hang the child's exit
    if not (child := os.fork()):
        signal.alarm(100)
        function()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def succeeds(scenario, **environment):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(scenario)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_an_exception_at_any_bytecode_leaves_no_helper_writing():
    succeeds("""
        def fail_at(count):
            def trace(frame, event, argument):
                nonlocal count
                frame.f_trace_opcodes = True
                if (count := count - 1) == 0:
                    raise TimeoutError
                return trace
            return trace

        out = np.empty_like(x)
        for count in range(1, 10_000):
            exp(x, out=out)
            out[:] = 7
            try:
                sys.settrace(fail_at(count))
                exp(x, out=out)
                break
            except TimeoutError:
                assert out[-1] == out[0] and out.min() == out.max(), count  # all of the call, or none of it
            finally:
                sys.settrace(None)
        assert 100 < count < 9_999
    """)


def test_signals_that_raise_or_call_the_same_kernel():
    succeeds("""
        def interrupt(*_):
            assert (exp(x) == 1).all()
            raise KeyboardInterrupt

        def call_forever():  # In Python 3.14, a signal at a loop's jump back can miss a `try` in the same frame.
            while True:
                assert exp(x)[-1] == 1

        signal.signal(signal.SIGALRM, interrupt)
        exp(x)
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 200):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                call_forever()
            except KeyboardInterrupt:
                pass
    """)


def test_a_child_calls_and_exits_whatever_other_threads_were_doing():
    succeeds("""
        def check():
            assert (exp(x) == 1).all() and (exp(x[:9]) == 1).all()

        check()
        in_a_child(lambda: None)
        keep_calling(len(x))
        keep_calling(9)
        for _ in range(5):
            in_a_child(check)
    """)


def test_a_fork_while_another_thread_compiles(tmp_path):
    scenario = """
        keep_calling(9)
        while not glob.glob(os.environ["OPGAUGE_CACHE_DIR"] + "/**/*.lock", recursive=True):
            time.sleep(0.001)
        in_a_child(lambda: print(int(exp(x).sum())))
    """
    assert succeeds(scenario, OPGAUGE_CACHE_DIR=str(tmp_path)) == "1048576\n"


@pytest.mark.parametrize("size", [9, 1 << 20])
def test_python_exits_while_threads_are_inside_calls(size):
    succeeds(f"exp(x); keep_calling({size}); keep_calling({size}); time.sleep(0.1)")


def test_an_exit_handler_can_still_wait_for_a_threads_call():
    script = """
        import atexit, queue, threading
        asked, answers = queue.Queue(), queue.Queue()
        atexit.register(lambda: (asked.put(1), print(answers.get(timeout=60))))
        import numpy as np, opgauge
        total = opgauge.kernel("iree-cpu", "compensated_sum")
        total(np.ones(1))
        threading.Thread(target=lambda: answers.put(total(np.ones(asked.get()))), daemon=True).start()
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], timeout=200) == b"1.0\n"


def test_a_process_that_never_opens_a_device_can_free_the_module():
    script = "import opgauge_iree.runtime as runtime; del runtime.NO_RESULTS"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
