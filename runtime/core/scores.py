"""What a step gives back: the logits after a token, wherever they are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.core.arrays import Array, best_indices, log_sum_exp

CANDIDATES = 64  # how many of the best tokens a step hands to the host
SHORTLIST = 32  # how many a shortlist computes exactly


class Table(Protocol):
    """The logits of one forward pass, wherever they are. They last until the next step."""

    def row(self, index: int) -> Array:
        """On the host. It must not be written to."""

    @property
    def mixer(self) -> "Mixer | None":
        """What can combine it with others on its device."""


class Share(NamedTuple):
    """One member's part in an ensemble's scores."""

    table: Any
    rows: list[int]
    log_sum_exps: list[float]
    weight: float


class Mixer(Protocol):
    place: str  # tables can be mixed if their mixers have the same

    def mix(self, shares: Sequence[Share], vocab_size: int, mean: bool) -> list["Scores"]:
        """The log of the weighted mean of probabilities, or the weighted sum of their logs."""


class HostTable(NamedTuple):
    logits: Array
    mixer: None = None

    def row(self, index: int) -> Array:
        row: Array = self.logits[index]
        return row


class CentredTable(NamedTuple):
    """A quantized LM head's logits. Few rows are ever read, so each is finished only then."""

    centred: Array
    offsets: Array
    top_ids: Array
    top_logits: Array
    mixer: None = None

    def row(self, index: int) -> Array:
        row: Array = self.centred[index] + self.offsets[index]
        row[self.top_ids[index]] = self.top_logits[index]
        return row


class ShortlistMiss(Exception):
    """More is needed than a shortlist's few tokens. `ShortlistBatch.rescore` computes the rest."""


class _NoLogits:
    mixer = None

    def row(self, index: int) -> Array:
        raise ShortlistMiss


NO_LOGITS = _NoLogits()


class Scores:
    """The logits of the token after one node: the best few, and where all of them are."""

    __slots__ = ("ids", "log_sum_exp", "phrases", "row", "table", "values")

    def __init__(
        self, ids: Array, values: Array, log_sum_exp: float, table: Table, row: int
    ) -> None:
        self.ids = ids  # best first; no other token scores above the last
        self.values = values
        self.log_sum_exp = log_sum_exp  # of a shortlist, it says only whether all is finite
        self.table = table
        self.row = row
        # An ensemble may offer ids past the vocabulary, each standing for several tokens.
        self.phrases: Mapping[int, Sequence[int]] | None = None

    def logits(self) -> Array:
        return self.table.row(self.row)

    def log_prob(self, token: int) -> float:
        if self.ids[0] == token:
            return float(self.values[0]) - self.log_sum_exp
        found = np.flatnonzero(self.ids == token)
        value = self.values[found[0]] if len(found) else self.logits()[token]
        return float(value) - self.log_sum_exp


def split_scores(ids: Array, values: Array, log_sum_exps: Array, table: Table) -> list[Scores]:
    """One `Scores` for each row of a graph's outputs."""
    rows = zip(ids, values, log_sum_exps.tolist(), strict=True)
    return [Scores(*row, table, index) for index, row in enumerate(rows)]


def rank(logits: Array) -> list[Scores]:
    """`Scores` for rows of logits that are already on the host."""
    ids = np.stack([best_indices(row, CANDIDATES) for row in logits])
    values = np.take_along_axis(logits, ids, axis=1)
    return split_scores(ids, values, log_sum_exp(logits), HostTable(logits))
