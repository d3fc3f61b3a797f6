"""Weights as small integers with a scale for each block, in the form that MatMulNBits reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_SIZES = (128, 64, 32, 16)  # those with fast kernels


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

    def matmul(self, x: Tensor) -> Tensor:
        """What the CPU computes: `x` is rounded to bytes, with a scale for each block of a row."""
        rounded = round_rows(in_blocks(x, self.codes.shape[2]), 127).flatten(1)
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
    """Layers with the same blocks and act-order, as one with all their outputs."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat([part.zeros for part in parts]),
    )


def block_size(group: int, most: int) -> int:
    """The largest that divides `group`, or the smallest if none does."""
    return next(
        (size for size in BLOCK_SIZES if size <= most and group % size == 0), BLOCK_SIZES[-1]
    )


def in_blocks(x: Tensor, size: int) -> Tensor:
    extra = -x.shape[-1] % size
    return torch.unflatten(functional.pad(x, (0, extra)) if extra else x, -1, (-1, size))


def round_rows(x: Tensor, levels: int) -> Tensor:
    """To whole steps along the last axis, with each row's peak `levels` steps from zero."""
    steps = (x.abs().amax(-1, keepdim=True) / levels).clamp_(min=1e-30)
    return (x / steps).round_() * steps
