"""What this machine can do at best, measured: a copy, and a float32 matrix product."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opgauge.machine import cpu_count


def _best_time(work: Callable[[], object], seconds: float) -> float:
    times, deadline = list[float](), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < 3:
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def copy_bandwidth(size: int) -> float:
    """Bytes read and written each second by a copy that touches `size` bytes, so in the same level of cache."""
    threads = cpu_count()
    # Half a page apart: some processors copy several times slower between addresses that nearly match.
    length = max(size // 2 // threads // 4096, 1) * 4096
    memory = np.ones(2 * threads * length + 2048, np.uint8)
    source, target = (
        part.reshape(threads, length) for part in (memory[: threads * length], memory[-threads * length :])
    )
    repeats = max((4 << 20) // source.nbytes, 1)  # so that handing work to a thread doesn't count

    def copy(part: int) -> None:
        for _ in range(repeats):
            np.copyto(target[part], source[part])

    with ThreadPoolExecutor(threads) as pool:
        shared = _best_time(lambda: list(pool.map(copy, range(threads))), 0.05) / repeats
    return 2 * source.nbytes / min(shared, _best_time(lambda: np.copyto(target, source), 0.02))


@functools.cache
def peak_flops() -> float:
    a, product = np.ones((2, 1024, 1024), np.float32)
    b = a.copy()
    rate = 2 * 1024**3 / _best_time(lambda: np.matmul(a, b, out=product), 0.3)
    time.sleep(0.2)  # BLAS threads spin for a while afterwards
    return rate
