"""The step interface: all that decoding knows of models, devices and ensembles."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from runtime.core.request import Request
from runtime.core.scores import (
    Scores,
)
from runtime.core.tree import Node

Asks = Mapping[Request, Sequence[Node]]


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
    def draft(self, asks: Asks, ahead: int, margin: float) -> dict[Request, list[Scores]]:
        """`step` by a cheaper copy of the model. The next `step` forgets what drafts cached.

        Up to `ahead` more may follow, for as long as each best token leads by `margin`.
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
