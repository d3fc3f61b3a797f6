"""Warnings about what a call lost: unknown characters, truncated inputs and cut outputs."""

from collections.abc import Sequence

from runtime.core.errors import UnknownTextWarning, warn
from runtime.core.request import Request
from runtime.decoding.search import Hypothesis

_MOST_NAMED = 40


def unknown_text_message(tokens: int, characters: str) -> str:
    distinct = list(dict.fromkeys(characters))
    named = ", ".join(map(repr, distinct[:_MOST_NAMED]))
    more = f" and {len(distinct) - _MOST_NAMED:,} more" if len(distinct) > _MOST_NAMED else ""
    return (
        f"The model's vocabulary cannot spell {named}{more}, so the model does not see them. "
        f"Unknown tokens in the input: {tokens:,}."
    )


def report_unknown_text(requests: Sequence[Request]) -> None:
    if tokens := sum(request.unknown_tokens for request in requests):
        characters = "".join(request.unknown_characters for request in requests)
        warn(unknown_text_message(tokens, characters), UnknownTextWarning)


def report_truncation(requests: Sequence[Request]) -> None:
    """For calls whose results have no `truncated` field."""
    if cut := sum(request.truncated for request in requests):
        warn(f"{cut} of {len(requests)} inputs were truncated to fit.")


def report_cut_outputs(requests: Sequence[Request], results: Sequence[list[Hypothesis]]) -> None:
    cut = sum(
        any(request.was_cut_short(len(hypothesis.token_ids)) for hypothesis in hypotheses)
        for request, hypotheses in zip(requests, results, strict=True)
    )
    if cut:
        warn(
            f"{cut} of {len(requests)} outputs reached the default length limit or the model's "
            "last position, and may be cut short. max_new_tokens sets the limit."
        )
