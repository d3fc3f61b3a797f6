"""Rounding weights to int4, with no zero points, which would slow the kernels by a tenth.

Error compensation follows GPTQ, with the inputs' covariance taken as low rank plus a diagonal. Each
block is adjusted before it is rounded, so as to cancel the errors of the blocks before it along the
inputs' principal directions.
"""

import math

import torch
from torch import Tensor

from convert.network.blocks import Blocks, block_size, in_blocks, stack
from convert.quantize.rows import rows_at_a_time

PREFERRED_BLOCK = 32

_MIDDLE = 8
_PEAK_STEPS = (7.4, 8.0, 8.7, 9.5)  # scales to try, as the steps from zero to a block's peak
_DIRECTIONS = 128
_UNSEEN = 3  # the diagonal, as a multiple of each input's variance: what the samples miss


def main_directions(x: Tensor) -> Tensor:
    """[inputs, directions]: the principal ones of the normalised rows, scaled by deviation."""
    x = x / x.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    if len(x) > x.shape[1]:  # the smaller of the two Gram matrices gives the same directions
        variances, axes = torch.linalg.eigh(x.T @ x / len(x))
        return torch.mul(axes, variances.clamp(min=0).sqrt())[:, -_DIRECTIONS:]
    mixes: Tensor = torch.linalg.eigh(x @ x.T).eigenvectors[:, -_DIRECTIONS:]
    return x.T @ mixes / math.sqrt(len(x))


def quantize_int4(
    weight: Tensor,
    importance: Tensor | None = None,
    most: int = PREFERRED_BLOCK,
    directions: Tensor | None = None,
) -> Blocks:
    """`importance` weighs each input's error."""
    inputs = weight.shape[1]
    size = block_size(inputs, most)
    weights = in_blocks(torch.ones(inputs) if importance is None else importance, size)
    if directions is None:
        parts = [
            _rounded(in_blocks(x, size), weights) for x in weight.split(rows_at_a_time(weight))
        ]
    else:
        along = in_blocks(directions.T, size).transpose(0, 1)
        parts = [_error_compensated(in_blocks(weight, size), weights, along)]
    return stack([_as_blocks(steps, scales[..., 0], inputs) for steps, scales in parts])


def _as_blocks(steps: Tensor, scales: Tensor, inputs: int) -> Blocks:
    zeros = torch.full(scales.shape, _MIDDLE, dtype=torch.uint8)
    return Blocks(4, (steps + _MIDDLE).byte(), scales, zeros, inputs)


def _error_compensated(values: Tensor, weights: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
    """`along` is [blocks, directions, size]."""
    eased = along / (_UNSEEN * weights.clamp(min=1e-6))[:, None]
    still_free = (eased @ along.mT).flip(0).cumsum(0).flip(0) + torch.eye(along.shape[1])
    nudges = torch.linalg.solve(still_free, eased)
    drift, parts = torch.zeros(len(values), along.shape[1]), []
    for index, block in enumerate(values.unbind(1)):
        steps, scales = _rounded(block - drift @ nudges[index], weights[index])
        drift += (steps * scales - block) @ along[index].T
        parts.append((steps.char(), scales))
    return torch.stack([x for x, _ in parts], 1), torch.stack([x for _, x in parts], 1)


def _rounded(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Whole steps along the last axis, and their scale."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True).clamp_(min=1e-30)
    # There is one more step below zero than above, and the scale's sign gives it to the peak.
    reach = -torch.where(high > -low, high, low)

    def steps(scales: Tensor) -> Tensor:
        return (values / scales).round_().clamp_(-_MIDDLE, _MIDDLE - 1)

    best, most = reach / _MIDDLE, torch.zeros_like(reach)
    for count in _PEAK_STEPS:
        # Given the steps, least squares gives the scale, and how much of the values it explains.
        taken = steps(reach / count)
        weighed = taken * weights
        fit = (weighed * values).sum(-1, keepdim=True)
        scales = fit / (weighed * taken).sum(-1, keepdim=True).clamp_(min=1e-30)
        better = fit * scales > most
        best, most = torch.where(better, scales, best), torch.where(better, fit * scales, most)
    return steps(best), best
