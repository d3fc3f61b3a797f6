"""The fp32 network in torch, with hooks on its matmuls and on its keys and values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convert.case import Case, source_inputs
from convert.network.architecture import Architecture, Attention, Linear, join
from convert.network.standard import StandardGraphs
from convert.network.torch_ops import TorchOps
from runtime.core.arrays import pad_right

Group = tuple[Linear, ...]  # layers that share an input, and so are one matmul
Matmul = Callable[[Tensor, Group], Tensor]
CacheHook = Callable[[Attention, Tensor, Tensor], tuple[Tensor, Tensor]]


def _matmul(x: Tensor, group: Group) -> Tensor:
    return x @ join(group).weight.load().T


class ObservedOps(TorchOps):
    def __init__(self, matmul: Matmul = _matmul, cache: CacheHook | None = None) -> None:
        self._matmul = matmul
        self._cache = cache

    def logits(self, architecture: Architecture, cases: Sequence[Case]) -> Tensor:
        """After each token of the cases' targets, which are padded on the right."""
        targets, mask = map(torch.from_numpy, pad_right([case.target for case in cases]))
        inputs = [targets, mask]
        if architecture.encoder is not None:
            inputs = [*map(torch.from_numpy, source_inputs(cases).values()), targets]
        logits: Tensor = StandardGraphs(self, architecture).forward(*inputs)[0]
        return logits

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        y, bias = self._matmul(x, tuple(layers)), join(layers).bias
        sizes = [layer.weight.shape[0] for layer in layers]
        return list(torch.split(y + bias.load() if bias else y, sizes, -1))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, attention: Attention
    ) -> Tensor:
        if self._cache is not None:
            key, value = self._cache(attention, key, value)
        return super().attend(query, key, value, bias, attention)
