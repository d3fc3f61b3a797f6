"""An int8 copy of the LM head whose outputs are proven ceilings on the true logits.

With x = hidden @ mixing, the logit of token v is x . w[v] + hidden . centre. Write x / step as
q + d, with q in integers, and w[v] as its rounded value r[v] plus e[v]. By Cauchy-Schwarz,

    x . w[v] / step  <=  q . r[v] + |d| |r[v]| + |x / step| |e[v]|.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from convert.quantize.int8 import Int8Weights, quantize_int8
from convert.quantize.rows import sample_rows

WIDEST_BOUNDED_HEAD = 2048  # the bound loosens with the width, and the LM head matters less

_WHITENING = 0.4  # an exponent; 0.5 would whiten the rows fully
_SAMPLED_ROWS = 16384
_CHUNK = 4096
_PEAK = 3.3  # the expected maximum of a few hundred normal values, in standard deviations
_SAFETY = 1.02  # for the rounding of fp32 itself, which is far smaller


@dataclass(frozen=True)
class BoundedHead:
    mixing: Tensor  # [width, width]
    centre: Tensor  # [width]
    rows: Int8Weights
    slack: Tensor  # the last two terms for each token, if the two lengths are within these:
    input_length: float  # of x / step
    residue_length: float  # of d
    longest_row: float


def bound_head(head: Tensor) -> BoundedHead:
    width, centre = head.shape[1], head.mean(0)
    mixing, unmixing = _mixing(sample_rows(head, _SAMPLED_ROWS) - centre)
    parts, lengths, errors = [], [], []
    for chunk in head.split(_CHUNK):
        rows = (chunk - centre) @ unmixing
        parts.append(quantize_int8(rows))
        rounded = parts[-1].dequantize()
        lengths.append(rounded.norm(dim=1))
        errors.append((rows - rounded).norm(dim=1))
    codes, scales = torch.cat([x.codes for x in parts]), torch.cat([x.scales for x in parts])
    length, error = _SAFETY * torch.cat(lengths), _SAFETY * torch.cat(errors)
    input_length, residue_length = 127 * width**0.5 / _PEAK, (width / 12) ** 0.5 + 0.3
    return BoundedHead(
        mixing,
        centre,
        Int8Weights(codes, scales),
        residue_length * length + input_length * error,
        input_length,
        residue_length,
        float(length.max()),
    )


def _mixing(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix for the inputs, and one for the weights that undoes it.

    Whitening makes the two lengths' product small, and a random rotation leaves no peaks.
    """
    spread, axes = torch.linalg.eigh((rows.T @ rows).double())
    spread = (spread / spread.mean().clamp(min=1e-30)).clamp(min=1e-4) ** _WHITENING
    noise = torch.randn(axes.shape, dtype=axes.dtype, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(noise).Q
    return (axes * spread @ rotation).float(), (axes / spread @ rotation).float()
