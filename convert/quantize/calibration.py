"""Calibration: what each layer would lose in a lower precision, from a forward and backward pass.

A small change d in a layer's output adds (g . d)^2 / 2 to the KL divergence, on average, where g is
the gradient of a random direction whose covariance is that of the model's own predictions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convert.case import Case
from convert.network.architecture import Architecture, join
from convert.quantize.observed import Group, ObservedOps
from convert.quantize.plan import FLOAT_TYPES
from convert.quantize.rounding import Rounding, centred, fit, fit_int4_head
from convert.quantize.rows import sample_rows
from runtime.bundle.manifest import Precision
from runtime.core.arrays import pad_right

FP16_LIMIT = 65504 / 4  # other inputs reach further than the samples do
_MOST_ROWS = 1536  # of a layer's inputs; a few clips of audio give several times as many
# The KL divergence that rotating an int8 layer's inputs must save, by the bundle's precision.
_WORTH_ROTATING = {"int8": 5e-6, "int4": 3e-4}


@dataclass
class Calibration:
    roundings: dict[Precision, Rounding] = field(default_factory=dict)
    loss: dict[Precision, float] = field(default_factory=dict)  # KL divergence per token


def calibrate(
    architecture: Architecture,
    cases: Sequence[Case],
    precisions: Sequence[Precision],
    count: Callable[[int], object],
) -> dict[Group, Calibration]:
    found: dict[Group, Calibration] = {}

    def observe(group: Group, matrix: Tensor, x: Tensor, gradient: Tensor) -> None:
        live = gradient.abs().amax(-1) > 0  # padding has no effect on the scores
        x, gradient = x[live], gradient[live]
        if precisions[0] not in FLOAT_TYPES:  # an overflow must be looked for in every row
            sample = sample_rows(x, _MOST_ROWS)
            x, gradient = sample, sample_rows(gradient, _MOST_ROWS) * (len(x) / len(sample)) ** 0.5
        if group == (architecture.head,) and precisions[0] not in FLOAT_TYPES:
            matrix = centred(matrix)  # the LM head is always int8, with an int4 copy
            found[group] = _calibrate_layer(matrix, x, gradient, ["int8"])
            found[group].roundings["int4"] = fit_int4_head(matrix, x)
        else:
            found[group] = _calibrate_layer(matrix, x, gradient, precisions)
        count(len(group))

    def matmul(x: Tensor, group: Group) -> Any:
        apply: Callable[..., Tensor] = _Matmul.apply
        return apply(x.requires_grad_(), group, observe)

    scored = torch.from_numpy(pad_right([case.target for case in cases])[1])
    with torch.enable_grad():
        logits = ObservedOps(matmul).logits(architecture, cases)
        probabilities = logits.detach().softmax(-1)
        signs = torch.randint(
            2, logits.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8
        )
        direction = probabilities.sqrt().mul_(signs * 2 - 1)
        direction -= probabilities.mul_(direction.sum(-1, keepdim=True))
        logits.backward(direction.mul_(scored[..., None] / scored.sum().sqrt()))
    return found


def fit_draft(architecture: Architecture, case: Case) -> dict[str, Rounding]:
    """How to round each of the decoder's matmuls, by its name. It needs no backward pass."""
    feed_forwards = [layer.feed_forward for layer in architecture.decoder.layers]
    attentions = [layer.self_attention for layer in architecture.decoder.layers]
    attentions += architecture.cross_attentions
    wanted = {layer for block in feed_forwards for layer in (block.up, block.down)}
    wanted |= {layer for block in attentions for layer in (block.query, block.output)}
    found: dict[str, Rounding] = {}

    def matmul(x: Tensor, group: Group) -> Tensor:
        layer = join(group)
        matrix = layer.weight.load()
        if layer is architecture.head:
            found[layer.name] = fit_int4_head(centred(matrix), x[0])
        elif wanted.intersection(group):
            found[layer.name] = fit(Rounding.choices("int8", matrix, x[0]), matrix, x[0])
        return x @ matrix.T

    ObservedOps(matmul).logits(architecture, [case])
    return found


def _calibrate_layer(
    matrix: Tensor, x: Tensor, gradient: Tensor, precisions: Sequence[Precision]
) -> Calibration:
    calibration, exact = Calibration(), x @ matrix.T

    def loss_of(quantized: Tensor) -> float:
        return float(
            ((gradient * (quantized - exact)).sum(-1).square().sum() / 2).nan_to_num(torch.inf)
        )

    for precision in precisions:
        if dtype := FLOAT_TYPES.get(precision):
            loss = loss_of((x.to(dtype).float() @ matrix.to(dtype).float().T).to(dtype).float())
            if precision == "fp16" and any(
                (v.abs() > FP16_LIMIT).any() for v in (x, exact, matrix)
            ):
                loss = torch.inf
        else:
            choices, worth = Rounding.choices(precision, matrix, x), _WORTH_ROTATING[precisions[0]]
            # Beside int4 layers, an int8 layer's usual error is too small to be worth a rotation.
            rounding = fit(choices if precision == precisions[0] else choices[:2], matrix, x)
            loss = loss_of(rounding.matmul(x, matrix))
            if precision == "int8" and loss > worth and rounding is not choices[-1]:
                # `fit` minimises the mean error, but a few outlying rows can cause most of the KL.
                least = loss_of(choices[-1].matmul(x, matrix))
                if least < loss - worth:
                    rounding, loss = choices[-1], least
            # The loss leaves out error compensation, which would look too good on its own samples.
            calibration.roundings[precision] = (
                rounding.with_error_compensation(x) if precision == "int4" else rounding
            )
        calibration.loss[precision] = loss
    return calibration


Observer = Callable[[Group, Tensor, Tensor, Tensor], None]


class _Matmul(torch.autograd.Function):
    """Reads its weight again in the backward pass, so that only one is ever in memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: Group, observe: Observer) -> Tensor:
        context.save_for_backward(x)
        context.group, context.observe = group, observe
        return x @ join(group).weight.load().T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = join(context.group).weight.load()
        context.observe(context.group, matrix, context.saved_tensors[0], gradient)
        return gradient @ matrix, None, None
