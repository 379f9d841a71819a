"""Which way each error goes. The choices look random, but depend only on the run and the step, so verdicts repeat."""

import functools
import math

import numpy as np

from opgauge.dtypes import Array, Shape

_POOL = 1 << 17


@functools.cache
def _sign_pool() -> Array:
    return np.asarray(np.random.default_rng(0).integers(0, 2, 2 * _POOL) * 2.0 - 1)


class Directions:
    """Those of one run, as factors of ±1."""

    def __init__(self, run: int) -> None:
        self._run = run
        self._draws = 0

    def independent(self, shape: Shape) -> Array:
        """A stretch of one fixed random sequence, which costs nothing to draw."""
        size = math.prod(shape)
        starts = [self._next() % _POOL for _ in range(0, max(size, 1), _POOL)]
        parts = [_sign_pool()[start : start + _POOL] for start in starts]
        return (parts[0] if size <= _POOL else np.concatenate(parts))[:size].reshape(shape)

    def common(self) -> float:
        return 1.0 if self.fraction() < 0.5 else -1.0

    def by_value(self, keys: Array, in_every_step: bool = False) -> Array:
        """The same for equal float64 keys: within this step, or throughout the run."""
        salt = self._mixed(0) if in_every_step else self._next()
        bits = np.array(keys, np.float64, ndmin=1).view(np.uint64) ^ np.uint64(salt)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            bits ^= bits >> np.uint64(32)
            bits *= np.uint64(multiplier)
        return np.asarray((bits >> np.uint64(63)) * 2.0 - 1).reshape(np.shape(keys))

    def fraction(self) -> float:
        return self._next() / 2.0**64

    def _next(self) -> int:
        self._draws += 1
        return self._mixed(self._draws)

    def _mixed(self, draw: int) -> int:
        """64 bits, by SplitMix64's mixing."""
        bits = ((self._run << 32) + draw + 1) * 0x9E3779B97F4A7C15 % 2**64
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
        return bits ^ (bits >> 31)
