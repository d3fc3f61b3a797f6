"""From measurements to a plan: the layers that cannot take a precision keep a higher one."""

import math
from collections.abc import Callable, Sequence

from convert.network.architecture import Architecture, Weight
from convert.parity.samples import Case
from convert.precision.measure import FP16_LIMIT, measure
from convert.precision.plan import BITS, Plan
from runtime.bundle import Precision

_LADDERS: dict[Precision, tuple[Precision, ...]] = {
    "int4": ("int4", "int8", "fp32"),
    "int8": ("int8", "fp32"),
    "fp16": ("fp16", "fp32"),
    "bf16": ("bf16", "fp32"),
}
_BYTES: dict[Precision, float] = {"int4": 0.64, "int8": 1.03, "fp16": 2, "bf16": 2, "fp32": 4}

# The KL divergence per token to aim for, and how much larger the layers may get for that alone.
_AIMS: dict[Precision, float] = {"int4": 0.02, "int8": 0.0005, "fp16": 0.0005, "bf16": 0.002}
_GROWTH = 1.2


def choose_plan(
    architecture: Architecture,
    precision: Precision,
    cases: Sequence[Case],
    count: Callable[[int], object],
) -> Plan:
    ladder, aim = _LADDERS[precision], _AIMS[precision]
    measured = measure(architecture, cases, ladder[:-1], count)
    chosen = dict.fromkeys(measured, precision)
    if precision == "fp16":
        chosen |= dict.fromkeys(_unbounded(architecture), "fp32")
    head = architecture.head.weight
    if precision in BITS:  # its best candidates are rescored, which the measurement does not see
        del chosen[head]

    def loss(weight: Weight, level: Precision) -> float:
        return measured[weight].loss.get(level, 0.0)

    def size(weight: Weight, level: Precision) -> float:
        return math.prod(weight.shape) * _BYTES[level]

    def higher(weight: Weight) -> Precision:
        return ladder[ladder.index(chosen[weight]) + 1]

    def gain_per_byte(weight: Weight) -> float:
        now, then = chosen[weight], higher(weight)
        gain = loss(weight, now) - loss(weight, then)
        return gain / (size(weight, then) - size(weight, now))

    for weight in chosen:  # a layer that alone misses the aim is raised whatever that costs
        while loss(weight, chosen[weight]) > aim:
            chosen[weight] = higher(weight)
    room = sum(
        _GROWTH * size(weight, precision) - size(weight, chosen[weight]) for weight in chosen
    )
    excess = sum(loss(weight, level) for weight, level in chosen.items()) - aim
    lowest = [weight for weight, level in chosen.items() if level == precision]
    for weight in sorted(lowest, key=gain_per_byte, reverse=True):
        cost = size(weight, higher(weight)) - size(weight, precision)
        if excess > 0 and cost <= room:
            excess -= loss(weight, precision) - loss(weight, higher(weight))
            room, chosen[weight] = room - cost, higher(weight)

    worst = sorted(chosen, key=lambda weight: -loss(weight, chosen[weight]))[:3]
    exceptions = {weight.name: level for weight, level in chosen.items() if level != precision}
    if precision == "int4":
        exceptions[head.name] = "int8"  # a 4-bit shortlist can miss the best token
    return Plan(
        precision,
        exceptions=dict(sorted(exceptions.items())),
        wide_tables=wide_tables(architecture),
        importance={weight.name: found.importance for weight, found in measured.items()},
        worst_layers=tuple(weight.name.removesuffix(".weight") for weight in worst),
    )


def wide_tables(architecture: Architecture) -> frozenset[str]:
    tables = {architecture.head.weight, *(stack.embedding for stack in architecture.stacks)}
    return frozenset(table.name for table in tables if table.load().abs().max() > FP16_LIMIT)


def _unbounded(architecture: Architecture) -> list[Weight]:
    blocks = [layer.feed_forward for stack in architecture.stacks for layer in stack.layers]
    return [block.down.weight for block in blocks if block.outgrows_fp16]
