"""Which precision each weight is stored and multiplied in."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from convert.network.architecture import Weight
from convert.quantize.rounding import Rounding
from runtime.bundle.manifest import Precision

INT4_HEAD = (
    ".shortlist"  # after the LM head's name: its int4 copy, for the shortlist of a row or two
)

FLOAT_TYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


class CacheScales(NamedTuple):
    """Of one attention's int8 KV cache, each [heads, head size]."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Plan:
    precision: Precision = "fp32"
    as_stored: bool = False  # a quantized checkpoint's integers are kept, and no others are made
    exceptions: dict[str, Precision] = field(default_factory=dict)  # by the name of a weight
    wide_tables: frozenset[str] = frozenset()  # those that stay in fp32
    roundings: dict[str, Rounding] = field(default_factory=dict)  # by the name of a whole matmul
    worst_layers: tuple[str, ...] = ()  # those that lose most, to name if the gate fails
    draft: "Plan | None" = None  # for the draft model, a quantized copy of the decoder
    is_draft: bool = False  # it shares the model's KV cache, and only proposes tokens
    shortlists: bool = False  # the CPU's step can give the best few tokens in place of scores
    shares_tied_head: bool = False  # the CPU keeps no packed copy of it; for fp32
    # For an int8 KV cache on the CPU, by the name of each attention's output layer, once folded.
    cache_scales: dict[str, CacheScales] = field(default_factory=dict)

    def of(self, weight: Weight) -> Precision:
        """As the weight of a linear layer."""
        if self.as_stored and weight.blocks is None:
            return self.of_table(weight)
        return self.exceptions.get(weight.name, self.precision)

    def of_table(self, weight: Weight) -> Precision:
        """As a table whose rows are looked up."""
        if weight.name in self.wide_tables or self.exceptions.get(weight.name) == "fp32":
            return "fp32"
        return self.precision if self.precision in FLOAT_TYPES else "fp16"

    def kept_precise(self) -> dict[str, str]:
        return {name.removesuffix(".weight"): kept for name, kept in self.exceptions.items()}
