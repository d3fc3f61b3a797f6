"""What is added to attention scores. Masks, windows and T5's bias are all lookups by distance."""

import math

import torch

from convert.network.architecture import Attention, RelativeBias, Weight
from convert.network.ops import Ops, Tensor

MASKED = -1e30  # finite, so that a padding row which sees nothing still gives numbers

_PADDING = Weight.of("padding_bias", torch.tensor([MASKED, 0.0]))
_ZERO = Weight.of("zero", torch.zeros(1))


class Biases:
    """The self-attention bias of each layer of a stack. Layers that are alike share one."""

    def __init__(
        self, ops: Ops, distances: Tensor, *, causal: bool, padding: Tensor | None = None
    ) -> None:
        self._ops = ops
        self._distances = distances  # [batch or 1, tokens, slots]: how far back each slot is
        self._causal = causal
        self._padding = padding
        self._made: dict[tuple[RelativeBias | None, int | None], Tensor] = {}

    def of(self, attention: Attention) -> Tensor:
        key = (attention.relative_bias, attention.window)
        if key not in self._made:
            self._made[key] = self._make(*key)
        return self._made[key]

    def _make(self, relative: RelativeBias | None, window: int | None) -> Tensor:
        if not self._causal and relative is None:
            return self._padding
        ops = self._ops
        # Beyond these distances nothing changes.
        farthest = max(relative.max_distance if relative else 0, window or 0)
        nearest = -1 if self._causal else -farthest
        table = _table(range(nearest, farthest + 1), relative, window, self._causal)
        index = ops.add(ops.clip(self._distances, nearest, farthest), -nearest)
        bias = ops.permute(ops.embed(table, index), (0, 3, 1, 2))
        return bias if self._padding is None else ops.add(bias, self._padding)


def padding_bias(ops: Ops, mask: Tensor, ids: Tensor) -> Tensor:
    """[batch, 1, tokens, slots], hiding from each of `ids` the slots where `mask` is 0."""
    slots = ops.unsqueeze(ops.unsqueeze(ops.embed(_PADDING, mask), 1), 1)
    tokens = ops.unsqueeze(ops.unsqueeze(ops.embed(_ZERO, ops.multiply(ids, 0)), 1), 3)
    return ops.add(slots, tokens)


def distances_between(ops: Ops, positions: Tensor, slot_positions: Tensor) -> Tensor:
    return ops.subtract(ops.unsqueeze(positions, 2), ops.unsqueeze(slot_positions, 1))


def _table(span: range, relative: RelativeBias | None, window: int | None, causal: bool) -> Weight:
    """[distances, heads or 1]."""

    def load() -> torch.Tensor:
        distances, table = torch.tensor(span), torch.zeros(len(span), 1)
        if relative is not None:
            table = relative.table.load()[_buckets(distances, relative, causal)]
        if causal:
            table[distances < 0] = MASKED
        if window is not None:
            table[distances >= window] = MASKED
        return table

    name = f"{relative.table.name if relative else 'causal'}.by_distance.{window or 'all'}"
    return Weight(name, (len(span), relative.table.shape[1] if relative else 1), load)


def _buckets(distances: torch.Tensor, relative: RelativeBias, causal: bool) -> torch.Tensor:
    """Half the buckets are exact distances and half are logarithmic; an encoder has two sets."""
    count = relative.table.shape[0] // (1 if causal else 2)
    exact = count // 2
    size = distances.abs()
    # In fp32 and in this order, since rounding decides the distances on a boundary.
    growth = torch.log(size.clamp(min=1).float() / exact) / math.log(relative.max_distance / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    return torch.where(size < exact, size, far) + (0 if causal else count * (distances < 0))
