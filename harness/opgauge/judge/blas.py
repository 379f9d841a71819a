"""A check of the library that multiplies matrices for references and for their noise."""

import functools

import numpy as np

from opgauge.errors import SetupError

# Rows, terms and columns. OpenBLAS has separate code for vectors, for small matrices, and for large ones.
_SHAPES = ((1, 67, 35), (35, 67, 1), (7, 19, 11), (131, 67, 139))


@functools.cache
def require_right_products() -> None:
    """OpenBLAS picks its code by the processor, and has been wrong on some. Every bound would then be wrong too."""
    rng = np.random.default_rng(0)
    for m, k, n in _SHAPES:
        a = rng.integers(-9, 10, (m, k))
        b = rng.integers(-9, 10, (k, n))
        exact = a @ b  # Integers never go through BLAS.
        for right in (b, np.asfortranarray(b)):
            if not np.array_equal(a.astype(np.float64) @ right.astype(np.float64), exact):
                raise SetupError(
                    f"NumPy gives a wrong float64 product of {m} × {k} by {k} × {n} on this machine, so no verdict "
                    "could be trusted; set OPENBLAS_CORETYPE to an older processor, such as Nehalem or ARMV8"
                )
