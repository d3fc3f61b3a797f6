"""Which precision each weight is stored and multiplied in."""

from dataclasses import dataclass, field

import torch

from convert.network.architecture import Architecture, Weight
from convert.precision.blocks import Blocks, quantize
from runtime.bundle import Precision

BITS: dict[Precision, int] = {"int8": 8, "int4": 4}
FLOAT_TYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


@dataclass(frozen=True)
class Plan:
    precision: Precision = "fp32"
    as_stored: bool = (
        False  # a quantized checkpoint's integers are kept, and nothing else is made one
    )
    exceptions: dict[str, Precision] = field(default_factory=dict)  # by the name of a weight
    wide_tables: frozenset[str] = frozenset()  # those that stay in fp32
    importance: dict[str, torch.Tensor] = field(default_factory=dict)
    worst_layers: tuple[str, ...] = ()  # those that lose most, to name if the gate fails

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

    def blocks(self, weight: Weight) -> Blocks:
        if self.as_stored and weight.blocks is not None:
            return weight.blocks()
        return quantize(weight.load(), BITS[self.of(weight)], self.importance.get(weight.name))

    def kept_precise(self) -> dict[str, str]:
        return {name.removesuffix(".weight"): kept for name, kept in self.exceptions.items()}


def draft_plan(architecture: Architecture) -> Plan:
    """For the copy of an fp32 decoder that drafts. It shares the fp32 tables."""
    head = architecture.head.weight.name
    tables = frozenset([head, architecture.decoder.embedding.name])
    return Plan("int8", exceptions={head: "int4"}, wide_tables=tables)
