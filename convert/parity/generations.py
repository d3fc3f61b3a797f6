"""Whole generations against eager mode's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convert.parity.reference import Generation
from convert.parity.report import Check
from runtime.bundle.manifest import Manifest
from runtime.core.options import UNSUPPORTED


class Output(NamedTuple):
    token_ids: list[int]
    score: float


Search = Callable[[list[Any], dict[str, Any]], list[Output]]  # from prompts and options


def short_options(manifest: Manifest, beams: int, new_tokens: int) -> dict[str, Any]:
    """The checkpoint's own defaults, made short and deterministic."""
    positions = manifest.network.target_positions
    options = {
        "max_new_tokens": min(new_tokens, positions // 2) if positions else new_tokens,
        "num_beams": beams,
    }
    if manifest.speech is not None:
        return options
    # Naming these spares a multilingual model the need for a target language.
    named = ("forced_bos_token_id", "decoder_start_token_id")
    return {name: manifest.generation.get(name) for name in named} | {
        **{name: None for name in UNSUPPORTED if name in manifest.generation},
        **options,
        "num_return_sequences": 1,
        "do_sample": False,
        "stop_strings": None,
    }


def compare_generations(
    search: Search, expected: Sequence[Generation], what: str, tolerance: float
) -> tuple[Check, int]:
    """Generate from each input alone and from all in a batch. Also counts the ties."""
    options, prompts = expected[0].options, [generation.prompt for generation in expected]
    found = [best for prompt in prompts for best in search([prompt], options)]
    found += search(prompts, options) if len(prompts) > 1 else []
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
