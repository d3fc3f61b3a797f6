"""The operations that the network is written in. Each output format implements them."""

from collections.abc import Sequence
from typing import Any, Protocol

from convert.network.architecture import Activation, Attention, Linear, Norm, Weight

Tensor = Any  # a value in an ONNX graph, or a torch tensor


class Ops(Protocol):
    def constant(self, weight: Weight) -> Tensor: ...

    def embed(self, table: Weight, ids: Tensor) -> Tensor:
        """The rows of a table."""

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        """Several layers on one input, which may be computed as one matmul."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Over the last axis."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor | int) -> Tensor: ...

    def subtract(self, a: Tensor, b: Tensor) -> Tensor: ...

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor: ...

    def clip(self, x: Tensor, low: int, high: int) -> Tensor: ...

    def differs(self, ids: Tensor, token: int) -> Tensor:
        """1 where an id is not `token`, else 0."""

    def running_sum(self, x: Tensor) -> Tensor:
        """Along axis 1."""

    def length(self, x: Tensor, axis: int) -> Tensor: ...

    def indices(self, x: Tensor, axis: int) -> Tensor:
        """[[0, 1, ...]], as long as an axis."""

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor: ...

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    def regroup(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Keep the first two axes, and reshape the rest to `sizes`."""

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def with_neighbours(self, x: Tensor, stride: int) -> Tensor:
        """Every `stride`th frame along axis 1, joined with the one before and the one after it.

        Zeros lie beyond both ends.
        """

    def cos_sin(self, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        """Of the products of integer `positions` and `frequencies`."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, heads: int, head_size: int) -> Tensor:
        """Rotary embedding of [batch, tokens, heads * head size], pairing each head's halves."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, attention: Attention
    ) -> Tensor:
        """`query` and the result are [batch, tokens, heads * head size]; `key` and `value` are
        [batch, kv heads, slots, head size]; `bias` is [batch or 1, heads or 1, tokens, slots],
        or None.
        """

    def alignment_scores(self, query: Tensor, key: Tensor, attention: Attention) -> Tensor:
        """What `attend` takes the softmax of, as [batch, alignment heads, tokens, slots]."""
