"""The step interface: all that decoding knows of models, devices and ensembles."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runtime.request import Node, Request

Array = NDArray[Any]
Asks = Mapping[Request, Sequence[Node]]

CANDIDATES = 64  # how many of the best tokens a step hands to the host
SHORTLIST = 32  # how many it computes exactly, where only the best is wanted


class Table(Protocol):
    """The logits of one run of a graph, wherever they are. They last until the next step."""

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


class Scores:
    """The logits of the token after one node: the best few at hand, and all of them on demand."""

    __slots__ = ("ids", "log_sum_exp", "phrases", "row", "table", "values")

    def __init__(
        self, ids: Array, values: Array, log_sum_exp: float, table: Table, row: int
    ) -> None:
        self.ids = ids  # best first; no other token scores above the last
        self.values = values
        self.log_sum_exp = log_sum_exp  # if the request's best suffices, only known to be finite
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


def best_indices(values: Array, count: int) -> Array:
    """Where the `count` largest values are, largest first, and earliest first among equals."""
    if len(values) > 64 * count:
        # The best of each of `count` or more groups bound the answer, and spare a full partition.
        groups = values[: len(values) // (8 * count) * 8 * count].reshape(-1, 8 * count).max(axis=0)
        near = np.flatnonzero(~(values < np.partition(groups, -count)[-count]))
        return near[np.argsort(-values[near], kind="stable")[:count]]
    return np.argsort(-values, kind="stable")[:count]


def log_sum_exp(values: Array) -> Array:
    """Over the last axis."""
    top = values.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray(top[..., 0] + np.log(np.exp(values - top).sum(axis=-1)))


class Batch(Protocol):
    """The caches of the requests that are decoded together. One thread uses it at a time."""

    def room(self, waiting: Sequence[Request]) -> int:
        """How many of the first of `waiting` may join now. An empty batch takes one or more."""

    def admit(self, requests: Sequence[Request]) -> None:
        """Encode the requests' sources, and give each a cache."""

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        """Score the token after each asked node; parents come before their children.

        Ancestors that the cache lacks are computed on the way, which is how prompts are read.
        Whatever is not an ancestor of an asked node may be forgotten, which is how to rewind.
        """

    def release(self, request: Request) -> None:
        """Free a request's cache."""


class DraftingBatch(Batch, Protocol):
    def draft(self, asks: Asks, ahead: int, doubt: float) -> dict[Request, list[Scores]]:
        """`step` by a cheaper copy of the model. The next `step` forgets what drafts cached.

        Up to `ahead` more may follow, for as long as each best token leads by `doubt`.
        """


class Backend(Protocol):
    """A loaded model. Its batches are independent of each other."""

    @property
    def device(self) -> str: ...

    @property
    def drafts(self) -> bool:
        """Whether its batches can `draft`."""

    @property
    def keeps_apart(self) -> bool:
        """Whether each request has runs of its own, whatever else is in its batch."""

    def open(self) -> Batch: ...

    def by_core(self) -> Sequence["Backend"]:
        """The same model for each of its threads to run alone, or nothing if that is no faster."""


def pad_right(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """Rows of ids as one array, and the mask of the real ones."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask.astype(np.int64)
