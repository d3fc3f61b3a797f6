"""NumPy helpers for logits and token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def best_indices(values: Array, count: int) -> Array:
    """Where the `count` largest values are, largest first, and earliest first among equals."""
    if len(values) > 64 * count:
        # The best of each of `count` or more groups bound the answer, and spare a full partition.
        groups = values[: len(values) // (8 * count) * 8 * count].reshape(-1, 8 * count).max(axis=0)
        near = np.flatnonzero(~(values < np.partition(groups, -count)[-count]))
        return near[np.argsort(-values[near], kind="stable")[:count]]
    return np.argsort(-values, kind="stable")[:count]


def log_sum_exp(values: Array) -> Array:
    """Over the last axis."""
    top = values.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray(top[..., 0] + np.log(np.exp(values - top).sum(axis=-1)))


def pad_right(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """Rows of ids as one array, and the mask of the real ones."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask.astype(np.int64)
