"""From calibration to a plan: the layers that cannot take a precision keep a higher one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from convert.case import Case
from convert.network.architecture import Architecture, join
from convert.quantize.bounded_head import WIDEST_BOUNDED_HEAD
from convert.quantize.calibration import FP16_LIMIT, calibrate, fit_draft
from convert.quantize.folding import fold
from convert.quantize.kv_cache import can_quantize_cache, fit_cache
from convert.quantize.observed import Group
from convert.quantize.plan import FLOAT_TYPES, INT4_HEAD, Plan
from runtime.bundle.manifest import Precision
from runtime.core.scores import SHORTLIST

LARGE_HEAD = 1 << 17

_LADDERS: dict[Precision, tuple[Precision, ...]] = {
    "int4": ("int4", "int8", "fp32"),
    "int8": ("int8", "fp32"),
    "fp16": ("fp16", "fp32"),
    "bf16": ("bf16", "fp32"),
}
_BYTES: dict[Precision, float] = {"int4": 0.625, "int8": 1, "fp16": 2, "bf16": 2, "fp32": 4}

# The KL divergence per token to aim for, and how much larger the layers may get for that alone.
_AIMS: dict[Precision, float] = {"int4": 0.02, "int8": 0.0005, "fp16": 0.0005, "bf16": 0.002}
_GROWTH = 1.2
_CACHE_AIMS: dict[Precision, float] = {"int4": 0.02, "int8": 0.004}  # for an int8 KV cache
# fp32 is slow, so an int8 layer moves up only if it saves this many times the mean loss a byte.
_STANDS_OUT = 3


def choose_plan(
    architecture: Architecture,
    precision: Precision,
    cases: Sequence[Case],
    count: Callable[[int], object],
) -> Plan:
    ladder, aim = _LADDERS[precision], _AIMS[precision]
    head = architecture.head
    calibrated = calibrate(architecture, cases, ladder[:-1], count)
    chosen = dict.fromkeys(calibrated, precision)
    if precision == "fp16":
        chosen |= dict.fromkeys(_unbounded(architecture), "fp32")
    if precision not in FLOAT_TYPES:
        del chosen[(head,)]  # calibration does not see that its best tokens are computed again

    def loss(group: Group, level: Precision) -> float:
        return calibrated[group].loss.get(level, 0.0)

    def size(group: Group, level: Precision) -> float:
        return math.prod(join(group).weight.shape) * _BYTES[level]

    def higher(group: Group) -> Precision:
        return ladder[ladder.index(chosen[group]) + 1]

    def gain_per_byte(group: Group) -> float:
        now, then = chosen[group], higher(group)
        return (loss(group, now) - loss(group, then)) / (size(group, then) - size(group, now))

    for group in chosen:  # a layer that alone misses the aim is raised whatever that costs
        while loss(group, chosen[group]) > aim:
            chosen[group] = higher(group)
    room = sum(_GROWTH * size(group, precision) - size(group, chosen[group]) for group in chosen)
    excess = sum(loss(group, level) for group, level in chosen.items()) - aim
    lowest = [group for group, level in chosen.items() if level == precision]
    average = (excess + aim) / sum(size(*entry) for entry in chosen.items())
    worthwhile = _STANDS_OUT * average if precision == "int8" else 0
    for group in sorted(lowest, key=gain_per_byte, reverse=True):
        cost = size(group, higher(group)) - size(group, precision)
        if excess > 0 and cost <= room and gain_per_byte(group) >= worthwhile:
            excess -= loss(group, precision) - loss(group, higher(group))
            room, chosen[group] = room - cost, higher(group)

    worst = sorted(chosen, key=lambda group: -loss(group, chosen[group]))[:3]
    if precision not in FLOAT_TYPES:
        chosen[(head,)] = "int8"  # int4 would blur the other tokens' probabilities
    raised = {group: level for group, level in chosen.items() if level != precision}
    exceptions = {layer.weight.name: level for group, level in raised.items() for layer in group}
    roundings = {
        join(group).name: found.roundings[level]
        for group, found in calibrated.items()
        if (level := chosen.get(group, precision)) in found.roundings
    }
    shortlists = precision not in FLOAT_TYPES and _gains_from_a_shortlist(architecture)
    if shortlists:
        roundings[head.name + INT4_HEAD] = calibrated[(head,)].roundings["int4"]
    return Plan(
        precision,
        shortlists=shortlists,
        exceptions=dict(sorted(exceptions.items())),
        wide_tables=wide_tables(architecture),
        roundings=roundings,
        worst_layers=tuple(join(group).name for group in worst),
    )


def with_int8_cache(
    architecture: Architecture, plan: Plan, cases: Sequence[Case], *, is_required: bool
) -> Plan:
    """The plan with an int8 KV cache, unless that would lose too much."""
    if plan.precision not in _CACHE_AIMS or not can_quantize_cache(architecture):
        return plan
    most_loss = math.inf if is_required else _CACHE_AIMS[plan.precision]
    return replace(plan, cache_scales=fit_cache(fold(architecture, plan)[0], cases, most_loss))


def exact_plan(architecture: Architecture, case: Case) -> Plan:
    """fp32 in the fast layout, with its draft model and shortlist."""
    head = architecture.head.weight
    if not _has_a_large_head(architecture):
        return Plan()
    shortlists = _gains_from_a_shortlist(architecture)
    draft = Plan(
        "int8",
        exceptions={head.name: "int4"},
        wide_tables=frozenset([head.name, architecture.decoder.table.name]),  # not copied
        roundings=fit_draft(architecture, case),
        is_draft=True,
        shortlists=shortlists,
    )
    return Plan(
        draft=draft,
        shortlists=shortlists and head.shape[1] <= WIDEST_BOUNDED_HEAD,
        # The copy is a large part of a small Whisper, and gains little once steps verify proposals.
        shares_tied_head=architecture.front_end is not None,
    )


def wide_tables(architecture: Architecture) -> frozenset[str]:
    tables = {architecture.head.weight, *architecture.tables}
    return frozenset(table.name for table in tables if table.load().abs().max() > FP16_LIMIT)


def _gains_from_a_shortlist(architecture: Architecture) -> bool:
    """Whisper's timestamp rules and thresholds need probabilities at every step."""
    return _has_a_large_head(architecture) and architecture.front_end is None


def _has_a_large_head(architecture: Architecture) -> bool:
    """A draft model and a shortlist save memory traffic, which does not limit a tiny model."""
    shape = architecture.head.weight.shape
    return shape[0] > SHORTLIST and math.prod(shape) >= LARGE_HEAD


def _unbounded(architecture: Architecture) -> list[Group]:
    blocks = [layer.feed_forward for stack in architecture.stacks for layer in stack.layers]
    return [(block.down,) for block in blocks if block.outgrows_fp16]
