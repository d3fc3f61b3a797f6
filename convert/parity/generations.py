"""Whole generations against eager mode's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convert.parity.reference import Generation
from convert.parity.report import Check
from runtime.decoding.search import Hypothesis
from runtime.model import Model


def search_ids(model: Model, inputs: list[list[int]], options: dict[str, Any]) -> list[Hypothesis]:
    """By the route that `generate` takes, shortlists included."""
    masks = [[1] * len(ids) for ids in inputs]
    return [
        best for best, *_ in model.search(inputs, scored=False, attention_mask=masks, **options)
    ]


def compare_generations(
    model: Model, expected: Sequence[Generation], what: str, tolerance: float
) -> tuple[Check, int]:
    """Generate from each input alone and from all in a batch. Also counts the ties."""
    options, inputs = expected[0].options, [generation.ids for generation in expected]
    found = [best for ids in inputs for best in search_ids(model, [ids], options)]
    found += search_ids(model, inputs, options) if len(inputs) > 1 else []
    same, ties, failure = 0, 0, None
    for want, got in zip([*expected, *expected], found, strict=False):
        if got.token_ids == want.tokens:
            same += 1
        elif _is_tie(want, got.token_ids, got.score, tolerance):
            ties += 1
        elif failure is None:
            failure = f"Generation ({what}) gives {got.token_ids}, and eager mode {want.tokens}."
    return Check("generation", what, f"{same} of {len(found)} identical", failure), ties


def _is_tie(want: Generation, tokens: list[int], score: float, tolerance: float) -> bool:
    """Whether eager mode itself scores the two outputs alike where they part."""
    if want.score is not None:
        return abs(score - want.score) <= tolerance * max(1, abs(want.score))
    for theirs, ours, scores in zip(want.tokens, tokens, want.step_scores, strict=False):
        if theirs != ours:
            scale = np.abs(scores[np.isfinite(scores)]).max()
            return bool(scores[theirs] - scores[ours] <= tolerance * scale)
    return False
