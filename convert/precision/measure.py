"""What each layer would lose in a lower precision, from one pass forward and one back.

A small change d in a layer's output adds (g . d)^2 / 2 to the KL divergence, on average, where g is
the gradient of a random direction whose covariance is that of the model's own predictions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convert.emit.torch_ops import TorchOps
from convert.network.architecture import Architecture, Linear, Weight
from convert.network.standard import StandardGraphs
from convert.parity.samples import Case
from convert.precision.blocks import quantize, round_activations
from convert.precision.plan import BITS, FLOAT_TYPES
from runtime.backends.step import pad_right
from runtime.bundle import Precision

FP16_LIMIT = 65504 / 4  # other inputs reach further than the samples do


@dataclass
class Measurement:
    importance: Tensor  # the mean square of each input
    loss: dict[Precision, float] = field(default_factory=dict)  # KL divergence per token


def measure(
    architecture: Architecture,
    cases: Sequence[Case],
    precisions: Sequence[Precision],
    count: Callable[[int], object],
) -> dict[Weight, Measurement]:
    targets, scored = map(torch.from_numpy, pad_right([case.target for case in cases]))
    inputs = [targets, scored]
    if architecture.encoder is not None:
        inputs = [*map(torch.from_numpy, pad_right([case.source for case in cases])), targets]
    found: dict[Weight, Measurement] = {}

    def observe(weight: Weight, matrix: Tensor, x: Tensor, gradient: Tensor) -> None:
        live = gradient.abs().amax(-1) > 0  # padding has no effect on the scores
        found[weight] = _measure_layer(matrix, x[live], gradient[live], precisions)
        count(1)

    with torch.enable_grad():
        logits = StandardGraphs(_MeasuringOps(observe), architecture).forward(*inputs)[0]
        probabilities = logits.detach().softmax(-1)
        signs = torch.randint(
            2, logits.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8
        )
        direction = probabilities.sqrt().mul_(signs * 2 - 1)
        direction -= probabilities.mul_(direction.sum(-1, keepdim=True))
        logits.backward(direction.mul_(scored[..., None] / scored.sum().sqrt()))
    return found


def _measure_layer(
    matrix: Tensor, x: Tensor, gradient: Tensor, precisions: Sequence[Precision]
) -> Measurement:
    squares = x.square().sum(0)
    measurement = Measurement(importance=squares / squares.mean().clamp(min=1e-30) + 0.1)
    exact = x @ matrix.T
    for precision in precisions:
        if precision in BITS:
            blocks = quantize(matrix, BITS[precision], measurement.importance)
            rough = round_activations(x, blocks.codes.shape[2]) @ blocks.dequantize().T
        else:
            dtype = FLOAT_TYPES[precision]
            rough = (x.to(dtype).float() @ matrix.to(dtype).float().T).to(dtype).float()
        loss = (gradient * (rough - exact)).sum(-1).square().sum() / 2
        overflows = precision == "fp16" and any(
            (values.abs() > FP16_LIMIT).any() for values in (x, exact, matrix)
        )
        measurement.loss[precision] = (
            float("inf") if overflows else float(loss.nan_to_num(torch.inf))
        )
    return measurement


Observer = Callable[[Weight, Tensor, Tensor, Tensor], None]


class _Product(torch.autograd.Function):
    """Reads its weight again on the way back, so that only one is ever in memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Weight, observe: Observer) -> Tensor:
        context.save_for_backward(x)
        context.weight, context.observe = weight, observe
        return x @ weight.load().T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = context.weight.load()
        context.observe(context.weight, matrix, context.saved_tensors[0], gradient)
        return gradient @ matrix, None, None


class _MeasuringOps(TorchOps):
    def __init__(self, observe: Observer) -> None:
        self._observe = observe

    def embed(self, table: Weight, ids: Tensor) -> Tensor:
        return super().embed(table, ids).requires_grad_()

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        product: Callable[..., Tensor] = _Product.apply
        return [
            product(x, layer.weight, self._observe) + (layer.bias.load() if layer.bias else 0)
            for layer in layers
        ]
