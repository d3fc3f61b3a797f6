"""The draft model against eager mode. A wrong one changes no answer, but costs all its speed."""

from typing import Any

import torch

from convert.case import Case, request_for
from convert.parity.report import Check

_AMONG_THE_BEST = 8
_LEAST_SHARE = 0.5  # a sound draft is near 1, and a ruined one near 0


def compare_draft(backend: Any, case: Case, expected: torch.Tensor) -> Check:
    """`expected` is eager mode's logits at the case's last positions."""
    batch, request = backend.open(), request_for(case)
    batch.admit([request])
    nodes = request.tree.chain(case.target)[-len(expected) :]
    batch.step({request: nodes[:1]})  # the exact model does the prefill
    proposed = [batch.draft({request: [node]})[request][0].ids[0] for node in nodes[1:]]
    batch.release(request)
    likely = expected[1:].topk(_AMONG_THE_BEST).indices.tolist()
    good = sum(token in best for token, best in zip(proposed, likely, strict=True))
    failure = (
        f"The draft graph differs from eager mode: only {good} of its {len(proposed)} proposals "
        f"are among eager mode's best {_AMONG_THE_BEST} tokens."
    )
    is_sound = good >= _LEAST_SHARE * len(proposed)
    result = f"{good} of {len(proposed)} among the best {_AMONG_THE_BEST}"
    return Check("draft", "proposed tokens", result, None if is_sound else failure)
