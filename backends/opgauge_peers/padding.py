"""For libraries whose top-k refuses k > n."""

import numpy as np

from opgauge import Array


def pad_neighbours(distances: Array, indices: Array, k: int, metric: str) -> tuple[Array, Array]:
    missing = ((0, 0), (0, k - distances.shape[1]))
    worst = np.finfo(np.float32).max * (-1 if metric == "inner_product" else 1)
    return np.pad(distances, missing, constant_values=worst), np.pad(
        indices.astype(np.int64), missing, constant_values=-1
    )
