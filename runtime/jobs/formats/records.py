"""A record of an input file, and the results that a job adds to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan
from typing import Any, Protocol

from runtime.core.errors import InputError, TercetError, suggestion
from runtime.decoding.search import Hypothesis

Outcome = list[Hypothesis] | TercetError | None  # None for a blank record

_RESULT_SUFFIXES = ("", "_finish_reason", "_truncated", "_error", "_unknown_tokens")


@dataclass
class Record:
    line: int
    item: Any = None  # what the model reads; None for a blank or bad record
    kept: Any = None  # the rest of its row
    error: TercetError | None = None
    size: int = 0


class Format(Protocol):
    def header(self) -> str: ...

    def records(self) -> Iterator[Record]: ...

    def row(self, record: Record, outcome: Outcome) -> str: ...


def is_blank(item: object) -> bool:
    if isinstance(item, float):
        return isnan(item)  # pandas writes a missing text as NaN
    return item is None or (isinstance(item, str) and not item.strip())


def result_columns(output_field: str) -> list[str]:
    return [output_field + suffix for suffix in _RESULT_SUFFIXES]


def results_of(outcome: Outcome) -> list[Any]:
    """A value for each of `result_columns`."""
    if not isinstance(outcome, list):
        return [None, None, None, None if outcome is None else str(outcome), None]
    texts, reasons = [x.text for x in outcome], [x.finish_reason for x in outcome]
    output = [texts[0], reasons[0]] if len(outcome) == 1 else [texts, reasons]
    return [*output, outcome[0].truncated, None, outcome[0].unknown_tokens]


def no_such_field(field: str, names: list[str]) -> InputError:
    return InputError(
        f"Expected one field {field!r} among {', '.join(map(repr, names[:12]))[:300]}."
        f"{suggestion(field, set(names) - {field})} Name the input's with --field."
    )
