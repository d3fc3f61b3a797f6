"""SmoothQuant and Hadamard rotation: transforms of a layer's inputs that its weights undo.

They keep a few large inputs from setting the quantization scale for all the others.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

# Hadamard's matrix, which is its own inverse, spreads each input evenly over its 32 neighbours.
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5) / 32**0.5


@dataclass(frozen=True, eq=False)
class InputTransform:
    """Smoothing evens out channels that are always large, and rotation those that spike."""

    smoothing: Tensor | None = None  # a factor for each input
    rotated: bool = False

    @classmethod
    def choices(cls, weight: Tensor, x: Tensor) -> list[InputTransform]:
        """For a layer whose inputs are like `x`, the cheapest first."""
        # The floors keep a channel that the samples left quiet from being blown up.
        smoothing = (_magnitude(weight, floor=0.05) / _magnitude(x, floor=0.55)).sqrt()
        can_rotate = weight.shape[1] % len(HADAMARD) == 0
        return [cls(), cls(smoothing), *[cls(smoothing, rotated=True)] * can_rotate]

    def inputs(self, x: Tensor) -> Tensor:
        return self._rotate(x if self.smoothing is None else x * self.smoothing)

    def weights(self, weight: Tensor) -> Tensor:
        return self._rotate(weight if self.smoothing is None else weight / self.smoothing)

    def _rotate(self, rows: Tensor) -> Tensor:
        if not self.rotated:
            return rows
        return torch.mm(rows.reshape(-1, len(HADAMARD)), HADAMARD).reshape(rows.shape)


def _magnitude(rows: Tensor, floor: float) -> Tensor:
    """Each column's size relative to its rows, by a fourth-power mean, which favours peaks."""
    shares = rows.square() / rows.square().mean(1, keepdim=True).clamp_(min=1e-30)
    squares = shares.square_().mean(0).sqrt_()
    return (squares + floor**2 * squares.mean()).clamp_(min=1e-12).sqrt_()
