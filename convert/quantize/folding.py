"""Folding SmoothQuant factors and Hadamard rotations into the layer before, where they are free."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from convert.network.architecture import (
    Architecture,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Stack,
    Weight,
    join,
)
from convert.quantize.plan import Plan
from convert.quantize.transforms import HADAMARD, InputTransform

Change = Callable[[Tensor], Tensor]


def fold(architecture: Architecture, plan: Plan) -> tuple[Architecture, Plan]:
    """A network that computes the same function, and the plan for it."""
    if not plan.roundings:
        return architecture, plan
    folder = _Folder(plan)
    encoder = architecture.encoder and folder.stack(architecture.encoder)
    folded = replace(architecture, encoder=encoder, decoder=folder.stack(architecture.decoder))
    return folded, replace(plan, roundings=folder.roundings)


class _Folder:
    def __init__(self, plan: Plan) -> None:
        self.roundings = dict(plan.roundings)
        self._shares_caches = plan.is_draft

    def stack(self, stack: Stack) -> Stack:
        layers = tuple(
            Layer(
                self._attention(layer.self_attention),
                self._feed_forward(layer.feed_forward),
                layer.cross_attention and self._attention(layer.cross_attention),
            )
            for layer in stack.layers
        )
        return replace(stack, layers=layers)

    def _feed_forward(self, block: FeedForward) -> FeedForward:
        """A positive factor passes through a gate or a ReLU."""
        if block.gate is None and block.activation != "relu":
            return block
        up, down = self._move(block.up, block.down, with_rotation=False)
        beside = [block.gate] if block.gate else []
        self._rename([*beside, block.up], [*beside, up])
        return replace(block, up=up, down=down)

    def _attention(self, old: Attention) -> Attention:
        """Attention mixes tokens, not channels, so a transform of the values passes through it."""
        new = old
        if old.scale != 1 and old.query_norm is None:
            new = replace(new, query=_with_outputs(old.query, lambda y: y * old.scale), scale=1.0)
        if old.heads == old.kv_heads and not self._shares_caches:
            value, output = self._move(old.value, old.output, old.head_size % len(HADAMARD) == 0)
            new = replace(new, value=value, output=output)
        before, after = ([one.query, one.key, one.value] for one in (old, new))
        for matmul in (slice(0, 3), slice(0, 1), slice(1, 3)):  # the fused QKV, Q alone, and KV
            self._rename(before[matmul], after[matmul])
        return new

    def _move(self, source: Linear, target: Linear, with_rotation: bool) -> tuple[Linear, Linear]:
        rounding = self.roundings.get(target.name)
        if rounding is None or rounding.transform.smoothing is None:
            return source, target
        rotated = rounding.transform.rotated
        moved = InputTransform(rounding.transform.smoothing, rotated and with_rotation)
        left = InputTransform(rotated=rotated and not with_rotation)
        self.roundings[target.name] = replace(rounding, transform=left)
        weight = _changed(target.weight, moved.weights)
        return _with_outputs(source, moved.inputs), replace(target, weight=weight)

    def _rename(self, before: list[Linear], after: list[Linear]) -> None:
        if rounding := self.roundings.pop(join(before).name, None):
            self.roundings[join(after).name] = rounding


def _with_outputs(layer: Linear, change: Change) -> Linear:
    """Under a new name, since the weight file may hold the layer's own bias for another graph."""
    name = f"{layer.name}_folded"
    bias = layer.bias and replace(_changed(layer.bias, change), name=f"{name}.bias")
    return Linear(name, _changed(layer.weight, lambda matrix: change(matrix.T).T), bias)


def _changed(weight: Weight, change: Change) -> Weight:
    return replace(weight, load=lambda: change(weight.load()))
