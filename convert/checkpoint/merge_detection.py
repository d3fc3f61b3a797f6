"""Telling whether a model's weights include a LoRA update, without the weights from before it.

An update is nearly orthogonal to the weights that it was trained on. So the weights' projection on
it is near 1 after a merge, and near 0 before one.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_NEAR = 0.3
_MOST_NOISE = 0.2  # at this standard deviation, a wrong answer is 3.5 of them away


def is_merged(weights_and_updates: Iterable[tuple[Tensor, Tensor]]) -> bool | None:
    """None if the projection is near neither, or the update is too small to show."""
    overlap = overlap_of_a_merge = variance = 0.0
    for weight, update in weights_and_updates:
        overlap += float((weight * update).sum())
        variance += float((weight * update).square().sum())
        # A merge that is saved in 16 bits rounds part of the update away.
        change = (weight + update).to(_narrowest_type(weight)).float() - weight
        overlap_of_a_merge += float((change * update).sum())
    if variance**0.5 >= _MOST_NOISE * overlap_of_a_merge:
        return None
    projection = overlap / overlap_of_a_merge
    if min(abs(projection), abs(projection - 1)) >= _NEAR:
        return None
    return projection > 0.5


def _narrowest_type(weight: Tensor) -> torch.dtype:
    types = (torch.bfloat16, torch.float16)
    return next((x for x in types if torch.equal(weight.to(x).float(), weight)), torch.float32)
