"""When each token is spoken: dynamic time warping over the decoder's cross-attention."""

import numpy as np

from runtime.core.arrays import Array, log_sum_exp


def token_positions(scores: Array, heard: int, filter_width: int) -> list[int]:
    """For each token, the encoder's position at which it ends.

    `scores` is [heads, tokens, source], and only the first `heard` positions hold audio.
    """
    if not scores.shape[1]:
        return []
    total = sum(_median_filter(_standardised(head, heard), filter_width) for head in scores)
    return _cheapest_path(np.negative(total, dtype=np.float64))


def _standardised(scores: Array, heard: int) -> Array:
    """How much more each token attends to a position than the other tokens do."""
    weights = np.exp(scores[:, :heard] - log_sum_exp(scores)[:, None])
    deviations = weights.std(axis=0)
    return np.asarray((weights - weights.mean(axis=0)) / np.where(deviations > 0, deviations, 1))


def _median_filter(rows: Array, width: int) -> Array:
    half, length = width // 2, rows.shape[1]
    if length <= half:
        return rows
    padded = np.pad(rows, ((0, 0), (half, half)), "reflect")
    shifted = [padded[:, at : at + length] for at in range(width)]
    # Half a bubble sort, on whole arrays. It is several times as fast as np.median.
    for end in range(width - 1, half - 1, -1):
        for at in range(end):
            pair = shifted[at : at + 2]
            shifted[at : at + 2] = np.minimum(*pair), np.maximum(*pair)
    return shifted[half]


def _cheapest_path(costs: Array) -> list[int]:
    """The column at which a path from corner to corner enters each row.

    It moves right, down, or both. Within a row, the cost of a run is a difference of running sums,
    so each row takes one vectorised pass.
    """
    totals = np.full(costs.shape[1] + 1, np.inf)  # of reaching the row above, from column -1 on
    totals[0] = 0
    rows = []
    for row in costs:
        sums, is_diagonal = np.cumsum(row), totals[:-1] < totals[1:]
        entering = np.minimum(totals[:-1], totals[1:]) - (sums - row)
        totals = np.concatenate([[np.inf], np.minimum.accumulate(entering) + sums])
        rows.append((entering, is_diagonal))
    entries, last = [], costs.shape[1] - 1
    for entering, is_diagonal in reversed(rows):
        entries.append(int(entering[: last + 1].argmin()))
        last = entries[-1] - int(is_diagonal[entries[-1]])
    return entries[::-1]
