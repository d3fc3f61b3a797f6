"""Rounding weights to int8 with one scale for each output, as the fastest integer kernels need."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from convert.network.blocks import round_rows
from convert.quantize.rows import rows_at_a_time


@dataclass(frozen=True)
class Int8Weights:
    """weight[n, k] = scales[n] * codes[n, k]."""

    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]

    def dequantize(self) -> Tensor:
        return self.codes.float().mul_(self.scales[:, None])

    def matmul(self, x: Tensor) -> Tensor:
        """What the CPU computes: each row of `x` is rounded to bytes too, with its own scale."""
        return round_rows(x, 127 if (x < 0).any() else 255) @ self.dequantize().T


def quantize_int8(weight: Tensor) -> Int8Weights:
    """Round to nearest, keeping the sum of each pair of neighbours within 128.

    A CPU without VNNI adds two products with inputs of up to 255 in 16 bits, which would saturate.
    """
    codes, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    count = rows_at_a_time(weight)
    for start in range(0, len(weight), count):
        part = slice(start, start + count)
        rows = weight[part]
        even = functional.pad(rows, (0, 1)) if rows.shape[1] % 2 else rows
        pairs = (even[:, ::2] + even[:, 1::2]).abs_().amax(1)
        scales[part] = torch.maximum(rows.abs().amax(1), pairs).clamp_(min=1e-30) / 127
        codes[part] = (rows / scales[part, None]).round_()
    return Int8Weights(codes, scales)
