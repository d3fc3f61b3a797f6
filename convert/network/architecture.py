"""A model as data: what each layer computes, and which weights it uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from convert.network.blocks import Blocks

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, eq=False)
class Weight:
    """Loaded as fp32, and only when it is needed. Tied weights are the same object."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]
    blocks: Callable[[], Blocks] | None = None  # its integers, if the checkpoint is quantized

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Weight:
        return cls(name, tuple(tensor.shape), lambda: tensor)


@dataclass(frozen=True, eq=False)
class Linear:
    name: str
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Weight
    bias: Weight | None  # with one it is a layer norm, and without one an RMS norm
    epsilon: float


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """T5's position bias: a value for each head and each bucket of distances."""

    table: Weight  # [buckets, heads]
    max_distance: int


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Weight  # [head size / 2]
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Attention:
    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    query_norm: Norm | None = None  # over each head
    key_norm: Norm | None = None
    relative_bias: RelativeBias | None = None
    window: int | None = None  # how many tokens each one sees, itself included
    alignment_heads: tuple[int, ...] = ()  # of cross-attention: those that follow the audio's time


@dataclass(frozen=True, eq=False)
class FeedForward:
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

    norm: Norm
    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None
    outgrows_fp16: bool = False  # on some inputs, whatever samples show


@dataclass(frozen=True, eq=False)
class Layer:
    self_attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None


@dataclass(frozen=True, eq=False)
class PositionTable:
    table: Weight
    offset: int = 0  # the row of position 0
    padding_id: int | None = None  # M2M100: this token has a row of its own, and is not counted


@dataclass(frozen=True, eq=False)
class Convolution:
    """Over time, as a linear layer on each frame joined with its two neighbours. GELU follows."""

    linear: Linear
    stride: int


@dataclass(frozen=True, eq=False)
class FrontEnd:
    """What a speech encoder has in place of token embeddings."""

    mel_bands: int
    convolutions: tuple[Convolution, ...]
    positions: Weight  # [the encoder's fixed length, width]

    @property
    def frames(self) -> int:
        """Of the spectrogram that it takes."""
        return self.positions.shape[0] * math.prod(x.stride for x in self.convolutions)


@dataclass(frozen=True, eq=False)
class Stack:
    """An encoder or a decoder."""

    embedding: Weight | FrontEnd
    layers: tuple[Layer, ...]
    max_positions: int | None = None
    embedding_scale: float = 1.0
    positions: PositionTable | None = None
    rotary: Rotary | None = None
    embedding_norm: Norm | None = None
    norm_first: bool = True  # before each block; otherwise after its residual sum
    final_norm: Norm | None = None

    @property
    def table(self) -> Weight:
        """The token embeddings of a stack that reads tokens."""
        assert isinstance(self.embedding, Weight)
        return self.embedding


@dataclass(frozen=True, eq=False)
class Architecture:
    decoder: Stack
    head: Linear
    encoder: Stack | None = None
    output_scale: float = 1.0  # applied before the head

    @property
    def stacks(self) -> list[Stack]:
        return [stack for stack in (self.encoder, self.decoder) if stack is not None]

    @property
    def tables(self) -> list[Weight]:
        return [stack.embedding for stack in self.stacks if isinstance(stack.embedding, Weight)]

    @property
    def front_end(self) -> FrontEnd | None:
        first = self.stacks[0].embedding
        return first if isinstance(first, FrontEnd) else None

    @property
    def cross_attentions(self) -> list[Attention]:
        return [layer.cross_attention for layer in self.decoder.layers if layer.cross_attention]


def join(layers: Sequence[Linear]) -> Linear:
    """Layers that read one input, as a single layer with all their outputs."""
    if len(layers) == 1:
        return layers[0]
    name = "+".join([layers[0].name, *(layer.name.rpartition(".")[2] for layer in layers[1:])])
    outputs = sum(layer.weight.shape[0] for layer in layers)

    def biases() -> torch.Tensor:
        return torch.cat(
            [x.bias.load() if x.bias else torch.zeros(x.weight.shape[0]) for x in layers]
        )

    weight = Weight(
        f"{name}.weight",
        (outputs, layers[0].weight.shape[1]),
        lambda: torch.cat([layer.weight.load() for layer in layers]),
    )
    has_bias = any(layer.bias for layer in layers)
    return Linear(name, weight, Weight(f"{name}.bias", (outputs,), biases) if has_bias else None)
