"""The step interface: all that the scheduler knows of models, devices and ensembles."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from runtime.core.arrays import Array
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node

Asks = Mapping[Request, Sequence[Node]]  # the nodes to score; parents come before their children


class BatchInvariance(NamedTuple):
    """What it takes for a request's tokens not to depend on the other requests.

    int8 matmuls round their inputs, which magnifies a change in the last bit until it can change a
    token. Attention chooses its kernels by a pass's width, which is the most new tokens in any row.
    So a row of an int8 request shares a pass only with rows that would take the same kernels.
    """

    widths: tuple[int, ...] = ()  # above each of these, attention takes other kernels

    @property
    def is_free(self) -> bool:
        return not self.widths

    @property
    def least_wide(self) -> int:
        """No chunk of a prefill may be shorter, or it would take other kernels than the rest."""
        return max(self.widths, default=1) + 1

    def may_share_a_pass(self, width: int, other: int) -> bool:
        return bisect_left(self.widths, width) == bisect_left(self.widths, other)


class Batch(Protocol):
    """The KV caches of the requests that are decoded together. One thread uses it at a time."""

    @property
    def max_scored(self) -> int:
        """How many nodes one step may score within the memory budget."""

    def admit(self, waiting: Sequence[Request]) -> int:
        """Give a KV cache to as many of the first of `waiting` as fit, and count them."""

    def prefill(self, asks: Asks, tokens: int) -> list[Request]:
        """Spend about `tokens` tokens of work on these requests' sources and prompts, in order.

        Returns those that have so little left that the next `step` should finish it.
        """

    def reserve(self, asks: Asks) -> None:
        """Grow the KV caches for this step, or raise `OutOfBudget`. `step` does so first too."""

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        """Score the token after each asked node.

        Whatever the KV caches lack, the source or ancestors, is computed on the way. Whatever is
        not an ancestor of an asked node may be forgotten, which is how a request rewinds.
        """

    def align(self, request: Request, tokens: Sequence[int]) -> Array:
        """A speech model's cross-attention scores, as [alignment heads, tokens, source]."""

    def release(self, request: Request) -> None:
        """Free a request's KV cache."""

    def trim(self) -> None:
        """Give back working memory, now that no request is running or waiting."""

    def close(self) -> None:
        """Let go of everything. After an error other than `OutOfBudget`, only this is safe."""


class ShortlistBatch(Batch, Protocol):
    def rescore(self, request: Request) -> dict[Node, Scores]:
        """Run a request's last forward pass again with the whole LM head, after a shortlist."""


class DraftBatch(ShortlistBatch, Protocol):
    def draft(self, asks: Asks) -> dict[Request, list[Scores]]:
        """`step` by the draft model. The next `step` forgets what the draft model cached."""


class Backend(Protocol):
    """A loaded model. Its batches share its memory budget, and are otherwise independent."""

    device: str
    vocab_size: int
    invariance: BatchInvariance
    has_draft_model: bool  # if so, it opens a `DraftBatch`
    gains_from_lookup: bool  # a step can verify a few more tokens for little more time
    replicas: int  # how many batches can run side by side, on a core each

    def open(self, share: float | None = None) -> Batch:
        """A batch that may use this share of the budget. With None, it has no limit."""

    def check_fits(self, request: Request, share: float = 1, worst_case: bool = False) -> None:
        """Raise an `InputError` if a request's shortest output, or its longest, cannot fit."""

    def own_core(self) -> AbstractContextManager[None]:
        """While several threads are inside this, each computes its steps by itself."""

    def expire(self, seconds: float) -> None:
        """Drop what the prefix cache has not used for this long."""
