"""Which proposers work on a step, and how far."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from runtime.core.optimizations import Optimizations
from runtime.core.request import Request
from runtime.core.step import Backend, Batch, DraftBatch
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
        self._drafts = backend.has_draft_model and optimizations.draft_model
        self._looks_up = backend.gains_from_lookup and optimizations.prompt_lookup
        self.has_proposers = self._drafts or self._looks_up
        self._lengths: dict[object, DraftLength] = {}  # for each kind of work
        self._indexes: dict[Request, NgramIndex] = {}

    def propose(
        self, batch: Batch, strategies: Sequence[Strategy], room: int
    ) -> Speculation | None:
        """At most `room` more nodes than the strategies ask for. None if that cannot help."""
        if not self.has_proposers or len(strategies) > MOST_SEQUENCES or room <= 0:
            return None
        searches = [x for x in strategies if isinstance(x, Search) and x.can_speculate]
        sequences = sum(search.request.options.width for search in searches)
        if len(searches) < len(strategies) or sequences > MOST_SEQUENCES:
            return None
        length = self._length_for(searches, sequences)
        proposers: list[Proposer] = []
        if len(searches) == 1 and self._suits_lookup(searches[0].request):
            proposers.append(PromptLookup(length, self._indexes))
        if self._drafts:
            proposers.append(DraftModel(cast(DraftBatch, batch), length.draft_steps()))
        # In each round, the first proposer that has something to add does.
        proposal = Proposal(searches, self._vocab_size, room)
        while proposal.tips and any(proposer.extend(proposal) for proposer in proposers):
            pass
        return Speculation(proposal, length)

    def forget(self, request: Request) -> None:
        self._indexes.pop(request, None)

    def _suits_lookup(self, request: Request) -> bool:
        """Beams and samples seldom take a proposal, which only the adaptive length would notice."""
        is_greedy = request.options.width == 1 and not request.options.do_sample
        return self._looks_up and (is_greedy or self._drafts)

    def _length_for(self, searches: Sequence[Search], sequences: int) -> DraftLength:
        most = max(1, MOST_NODES // sequences - 1)
        if not self._drafts:
            return FixedLength(0)
        if not self._optimizations.adaptive_draft_length:
            return FixedLength(min(_FIXED_DRAFT_STEPS, most))
        samples = any(search.request.options.do_sample for search in searches)
        shortlists = all(search.request.argmax_only for search in searches)
        kind = (sequences, len(searches), samples, shortlists)
        if kind not in self._lengths:
            self._lengths[kind] = AdaptiveLength(most)
        return self._lengths[kind]
