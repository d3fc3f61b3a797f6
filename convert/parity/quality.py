"""The quality gate: how far a low-precision bundle's predictions are from the fp32 model's."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convert.case import Case, request_for
from convert.parity.report import Check
from runtime.bundle.manifest import Precision


class Gate(NamedTuple):
    max_kl: float  # nats per token
    min_agreement: float  # the share of positions with the same best token


GATES: dict[Precision, Gate] = {
    "fp16": Gate(0.01, 0.95),
    "bf16": Gate(0.02, 0.9),
    "int8": Gate(0.02, 0.9),
    "int4": Gate(0.25, 0.7),
}
# A GPTQ or AWQ checkpoint's weights are kept, and the fast kernels round only their inputs.
AS_STORED_GATE = Gate(0.05, 0.85)


def compare_quality(
    backend: Any, cases: Sequence[Case], expected: Sequence[torch.Tensor], gate: Gate, cure: str
) -> Iterator[Check]:
    kl, agreement = _divergence(backend, cases, expected)
    over = f"over {sum(map(len, expected))} tokens"
    yield _divergence_check(over, kl, gate, cure)
    yield Check(
        "quality",
        f"top-1 agreement {over}",
        f"{agreement:.1%} (at least {gate.min_agreement:.0%})",
        None
        if agreement >= gate.min_agreement
        else f"Top-1 agreement is {agreement:.1%}, under {gate.min_agreement:.0%}. {cure}",
    )


def compare_long_quality(
    backend: Any, case: Case, expected: torch.Tensor, gate: Gate, cure: str
) -> Check:
    """At a long case's last positions, which are too few for a steady top-1 agreement."""
    kl, _ = _divergence(backend, [case], [expected])
    return _divergence_check(f"after {len(case.target)} tokens", kl, gate, cure)


def _divergence(
    backend: Any, cases: Sequence[Case], expected: Sequence[torch.Tensor]
) -> tuple[float, float]:
    """The mean KL divergence and top-1 agreement. `expected` is each case's last logits."""
    divergences, agreements = [], []
    batch = backend.open()
    for case, logits in zip(cases, expected, strict=True):
        request = request_for(case)
        batch.admit([request])
        scores = batch.step({request: request.tree.chain(case.target)[-len(logits) :]})[request]
        ours = torch.stack([torch.tensor(row.logits()) for row in scores]).log_softmax(-1)
        batch.release(request)
        theirs = logits.log_softmax(-1)
        divergences.append(torch.where(theirs.isinf(), 0, theirs.exp() * (theirs - ours)).sum(-1))
        agreements.append(torch.tensor([row.ids[0] for row in scores]) == theirs.argmax(-1))
    return float(torch.cat(divergences).mean()), float(torch.cat(agreements).float().mean())


def _divergence_check(where: str, kl: float, gate: Gate, cure: str) -> Check:
    failure = (
        f"The KL divergence from fp32 is {kl:.2g} {where}, "
        f"over the limit of {gate.max_kl:g}. {cure}"
    )
    result = f"{kl:.2g} (at most {gate.max_kl:g})"
    passed = kl <= gate.max_kl
    return Check("quality", f"KL divergence {where}", result, None if passed else failure)
