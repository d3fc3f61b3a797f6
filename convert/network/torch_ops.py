"""`Ops` as torch calls that trace cleanly: no branch on a value, and no fixed size or device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from convert.network.architecture import Activation, Attention, Linear, Norm, Weight


def count_along(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.size(axis), device=x.device).unsqueeze(0)


class TorchOps(ABC):
    def constant(self, weight: Weight) -> Tensor:
        return weight.load()

    def embed(self, table: Weight, ids: Tensor) -> Tensor:
        return self.constant(table)[ids]

    @abstractmethod
    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        shape, weight = norm.weight.shape, self.constant(norm.weight)
        if norm.bias is None:
            return functional.rms_norm(x, list(shape), weight, norm.epsilon)
        return functional.layer_norm(x, shape, weight, self.constant(norm.bias), norm.epsilon)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "relu":
            return functional.relu(x)
        if activation == "silu":
            return functional.silu(x)
        return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")

    def add(self, a: Tensor, b: Tensor | int) -> Tensor:
        return a + b

    def subtract(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        return a * b

    def clip(self, x: Tensor, low: int, high: int) -> Tensor:
        return x.clamp(low, high)

    def differs(self, ids: Tensor, token: int) -> Tensor:
        return ids.ne(token).to(torch.int64)

    def running_sum(self, x: Tensor) -> Tensor:
        return x.cumsum(1)

    def length(self, x: Tensor, axis: int) -> int:
        return x.size(axis)

    def indices(self, x: Tensor, axis: int) -> Tensor:
        return count_along(x, axis)

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        return x.unsqueeze(axis)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x.permute(*order).contiguous()

    def regroup(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        return x.flatten(2) if len(sizes) == 1 else torch.unflatten(x, 2, sizes)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def with_neighbours(self, x: Tensor, stride: int) -> Tensor:
        x = functional.pad(x, (0, 0, 1, 1))
        return torch.cat([x[:, :-2:stride], x[:, 1:-1:stride], x[:, 2::stride]], 2)

    def cos_sin(self, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions * frequencies
        return angles.cos(), angles.sin()

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, heads: int, head_size: int) -> Tensor:
        first, second = torch.unflatten(x, 2, (heads, head_size)).chunk(2, 3)
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).flatten(2)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, attention: Attention
    ) -> Tensor:
        query = torch.unflatten(query, 2, (attention.heads, attention.head_size)).transpose(1, 2)
        grouped = attention.kv_heads != attention.heads
        mixed = functional.scaled_dot_product_attention(
            query, key, value, bias, scale=attention.scale, enable_gqa=grouped
        )
        return mixed.transpose(1, 2).flatten(2)

    def alignment_scores(self, query: Tensor, key: Tensor, attention: Attention) -> Tensor:
        query = torch.unflatten(query * attention.scale, 2, (attention.heads, attention.head_size))
        scores = [query[:, :, head] @ key[:, head].mT for head in attention.alignment_heads]
        return torch.stack(scores, 1)
