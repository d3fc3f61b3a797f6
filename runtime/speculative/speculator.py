"""Which proposers work on a step, and how far."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from runtime.core.limits import MAX_LOOKUP_MATCH
from runtime.core.optimizations import Optimizations
from runtime.core.request import Request
from runtime.core.step import Backend, Batch, BatchInvariance, DraftBatch
from runtime.decoding.search import Search
from runtime.decoding.strategy import Strategy
from runtime.speculative.adaptive_length import AdaptiveLength
from runtime.speculative.draft_length import MOST_NODES, DraftLength, FixedLength
from runtime.speculative.draft_model import DraftModel
from runtime.speculative.prompt_lookup import NgramIndex, PromptLookup
from runtime.speculative.proposal import Proposal, Proposer

MOST_SEQUENCES = 8  # with more, a step is bound by arithmetic, which speculation only adds to
_FIXED_DRAFT_STEPS = 8


class Speculation(NamedTuple):
    proposal: Proposal
    length: DraftLength  # which wants to hear how the step went


class Speculator:
    def __init__(self, backend: Backend, optimizations: Optimizations) -> None:
        self._vocab_size = backend.vocab_size
        self._optimizations = optimizations
        self._has_proposers = backend.has_draft_model and (
            optimizations.draft_model or optimizations.prompt_lookup
        )
        # An int4 request's passes must not depend on timings, or on the other requests.
        self._is_fixed = (
            backend.invariance is BatchInvariance.UNBATCHED and optimizations.prompt_lookup
        )
        self._lengths: dict[object, DraftLength] = {}  # for each kind of work
        self._indexes: dict[Request, NgramIndex] = {}

    @property
    def reserved(self) -> int:
        """How many nodes a step must have room to propose for each request."""
        return MAX_LOOKUP_MATCH - 1 if self._is_fixed else 0

    def propose(
        self, batch: Batch, strategies: Sequence[Strategy], room: int
    ) -> Speculation | None:
        """At most `room` more nodes than the strategies ask for. None if that cannot help."""
        if self._is_fixed:
            return self._by_fixed_rule(strategies, room)
        if not self._has_proposers or len(strategies) > MOST_SEQUENCES or room <= 0:
            return None
        searches = _speculable(strategies)
        sequences = sum(search.request.options.width for search in searches)
        if len(searches) < len(strategies) or sequences > MOST_SEQUENCES:
            return None
        length = self._length_for(searches, sequences)
        proposers: list[Proposer] = [DraftModel(cast(DraftBatch, batch), length.draft_steps())]
        if len(searches) == 1 and self._optimizations.prompt_lookup:
            proposers.insert(0, PromptLookup(length, self._indexes))
        return self._run(proposers, searches, room, length)

    def forget(self, request: Request) -> None:
        self._indexes.pop(request, None)

    def _by_fixed_rule(self, strategies: Sequence[Strategy], room: int) -> Speculation:
        greedy = [
            search
            for search in _speculable(strategies)
            if search.request.options.width == 1 and not search.request.options.do_sample
        ]
        length = FixedLength(0)
        return self._run([PromptLookup(length, self._indexes)], greedy, room, length)

    def _run(
        self,
        proposers: Sequence[Proposer],
        searches: Sequence[Search],
        room: int,
        length: DraftLength,
    ) -> Speculation:
        """In each round, the first proposer that has something to add does."""
        proposal = Proposal(searches, self._vocab_size, room)
        while proposal.tips and any(proposer.extend(proposal) for proposer in proposers):
            pass
        return Speculation(proposal, length)

    def _length_for(self, searches: Sequence[Search], sequences: int) -> DraftLength:
        most = max(1, MOST_NODES // sequences - 1)
        if not self._optimizations.draft_model:
            return FixedLength(0)
        if not self._optimizations.adaptive_draft_length:
            return FixedLength(min(_FIXED_DRAFT_STEPS, most))
        samples = any(search.request.options.do_sample for search in searches)
        shortlists = all(search.request.argmax_only for search in searches)
        kind = (sequences, len(searches), samples, shortlists)
        if kind not in self._lengths:
            self._lengths[kind] = AdaptiveLength(most)
        return self._lengths[kind]


def _speculable(strategies: Sequence[Strategy]) -> list[Search]:
    return [x for x in strategies if isinstance(x, Search) and x.can_speculate]
