"""Weights as small integers with a scale for each block, in the form that MatMulNBits reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from convert.precision.rows import round_rows, rows_at_a_time

BLOCK_SIZES = (128, 64, 32, 16)  # those with fast kernels
PREFERRED_BLOCK = 32
_CLIPPINGS = (1.0, 0.94, 0.88, 0.8)  # shares of a block's range that 4 bits may span


@dataclass(frozen=True)
class Blocks:
    """weight[n, order[k]] += scales[n, k // size] * (codes[n, k] - zeros[n, k // size])."""

    bits: int
    codes: Tensor  # uint8 [outputs, blocks, size]
    scales: Tensor  # float32 [outputs, blocks]
    zeros: Tensor  # uint8 [outputs, blocks]
    inputs: int
    order: Tensor | None = None  # the input that each column reads, if not its own

    @property
    def is_symmetric(self) -> bool:
        return bool((self.zeros == 1 << (self.bits - 1)).all())

    def dequantize(self) -> Tensor:
        values = (
            self.codes.float().sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)
        )
        if self.order is None:
            return values[:, : self.inputs]
        return torch.zeros(len(values), self.inputs).index_add_(1, self.order, values)

    def product(self, x: Tensor) -> Tensor:
        """What the CPU computes: `x` is rounded to bytes, with a scale for each block of a row."""
        rounded = round_rows(_in_blocks(x, self.codes.shape[2]), 127).flatten(1)
        return rounded[:, : self.inputs] @ self.dequantize().T

    def rows(self, part: slice) -> Blocks:
        return replace(
            self, codes=self.codes[part], scales=self.scales[part], zeros=self.zeros[part]
        )

    def reads_like(self, other: Blocks) -> bool:
        if (self.bits, self.codes.shape[1:]) != (other.bits, other.codes.shape[1:]):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    def packed(self, codes: Tensor) -> Tensor:
        """Codes or zero points as bytes, the earlier of two in the low bits."""
        if self.bits == 8:
            return codes
        codes = functional.pad(codes, (0, codes.shape[-1] % 2))
        return codes[..., ::2] | codes[..., 1::2] << 4


def stack(parts: Sequence[Blocks]) -> Blocks:
    """Layers that read alike, as one with all their outputs."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat([part.zeros for part in parts]),
    )


def quantize_blocks(
    weight: Tensor, importance: Tensor | None = None, most: int = PREFERRED_BLOCK
) -> Blocks:
    """Round to 4 bits. `importance` weighs each input's error in choosing scales."""
    inputs = weight.shape[1]
    size = block_size(inputs, most)
    weights = _in_blocks(torch.ones(inputs) if importance is None else importance, size)
    parts = []
    for rows in weight.split(rows_at_a_time(weight)):
        codes, scales, zeros = _clipped(_in_blocks(rows, size), weights)
        parts.append(Blocks(4, codes.byte(), scales[..., 0], zeros[..., 0].byte(), inputs))
    return stack(parts)


def block_size(group: int, most: int) -> int:
    """The largest that divides `group`, or the smallest if none does."""
    return next(
        (size for size in BLOCK_SIZES if size <= most and group % size == 0), BLOCK_SIZES[-1]
    )


def _in_blocks(x: Tensor, size: int) -> Tensor:
    extra = -x.shape[-1] % size
    return torch.unflatten(functional.pad(x, (0, extra)) if extra else x, -1, (-1, size))


def _clipped(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = values.amin(-1, keepdim=True).clamp_(max=0)
    span = (values.amax(-1, keepdim=True).clamp_(min=0) - low).clamp_(min=1e-30)
    zeros = (-15 * low / span).round_()
    lowest, highest = -zeros, 15 - zeros

    def steps(scales: Tensor) -> Tensor:
        return (values / scales).round_().clamp_(lowest, highest)

    best, most = span / 15, torch.full_like(span, -1)
    for share in _CLIPPINGS:
        # Given the steps, least squares gives the scale, and how much of the values it explains.
        taken = steps(span * (share / 15))
        weighed = taken * weights
        fit = (weighed * values).sum(-1, keepdim=True)
        scales = fit / (weighed * taken).sum(-1, keepdim=True).clamp_(min=1e-30)
        better = (fit * scales > most) & (scales > 0)
        best, most = torch.where(better, scales, best), torch.where(better, fit * scales, most)
    return steps(best) + zeros, best, zeros
