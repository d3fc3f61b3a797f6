"""Proposals from the draft model, a quantized copy of the decoder that shares its KV cache."""

from math import isfinite

from runtime.core.step import DraftBatch
from runtime.decoding.strategy import advance
from runtime.speculative.proposal import Proposal

MARGIN = 0.1  # how far off the draft model's log-probabilities may well be


class DraftModel:
    def __init__(self, batch: DraftBatch, steps: int) -> None:
        self._batch = batch
        self._steps = steps

    def extend(self, proposal: Proposal) -> bool:
        """Take a fork of each search one step on."""
        if proposal.drafted >= self._steps:
            return False
        forks, proposal.tips = [tip.fork(MARGIN) for tip in proposal.tips], []
        asks = {fork.request: list(dict.fromkeys(fork.asks())) for fork in forks}
        drafted = self._batch.draft(asks)
        proposal.drafted += 1
        for fork in forks:
            request = fork.request
            if not all(isfinite(scores.log_sum_exp) for scores in drafted[request]):
                continue
            advance(fork, dict(zip(asks[request], drafted[request], strict=True)), self._batch)
            # After a close call, the step verifies both sides and nothing is built on either.
            is_whole = proposal.add(request, fork.asks() + fork.alternates)
            if is_whole and fork.paths and not fork.alternates:
                proposal.tips.append(fork)
        return True
