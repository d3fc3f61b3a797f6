"""`union`: the members vote on each other's best few tokens (after UniTE, arXiv 2410.03777)."""

from collections.abc import Sequence

import numpy as np

from runtime.core.arrays import Array, best_indices
from runtime.core.scores import Scores
from runtime.ensemble.members import Opinion

_PROPOSED = 10


class _Sparse:
    """Logits that are minus infinity outside the candidates."""

    mixer = None

    def __init__(self, ids: Array, values: Array, size: int) -> None:
        self._ids, self._values, self._size = ids, values, size

    def row(self, index: int) -> Array:
        logits = np.full(self._size, -np.inf, np.float32)
        logits[self._ids] = self._values
        return logits


def combine(nodes: Sequence[Sequence[Opinion]]) -> list[Scores]:
    return [_vote(opinions) for opinions in nodes]


def _vote(opinions: Sequence[Opinion]) -> Scores:
    leader = opinions[0].member.vocabulary
    logits = [opinion.logits() for opinion in opinions]
    proposals = [_proposals(*pair) for pair in zip(opinions, logits, strict=True)]
    # The output is in the leader's tokens, so what those cannot spell cannot be chosen.
    spelt = {
        key: (proposals[0][key],) if key in proposals[0] else leader.spell(key)
        for proposed in proposals
        for key in proposed
    }
    keys = [key for key, tokens in spelt.items() if tokens]
    total = np.zeros(len(keys))
    for opinion, own, proposed in zip(opinions, logits, proposals, strict=True):
        spell = opinion.member.vocabulary.spell
        firsts = [proposed.get(key, (*spell(key), -1)[0]) for key in keys]
        values = np.where(np.array(firsts) < 0, -np.inf, own[firsts])
        if values.max() > -np.inf:
            chances = np.exp(values - values.max())
            total += opinion.member.weight * chances / chances.sum()

    phrases: dict[int, Sequence[int]] = {}
    ids = []
    for key in keys:
        if len(spelt[key]) > 1:
            phrases[leader.size + len(phrases)] = spelt[key]
        ids.append(spelt[key][0] if len(spelt[key]) == 1 else leader.size + len(phrases) - 1)
    order = best_indices(total, len(total))
    with np.errstate(divide="ignore", invalid="ignore"):
        best, values = np.array(ids)[order], np.log(total[order] / total.sum()).astype(np.float32)
    broken = not all(np.isfinite(opinion.scores.log_sum_exp) for opinion in opinions)
    table = _Sparse(best, values, leader.size + len(phrases))
    scores = Scores(best, values, np.nan if broken else 0.0, table, 0)
    scores.phrases = phrases
    return scores


def _proposals(opinion: Opinion, logits: Array) -> dict[bytes, int]:
    """A member's best tokens by their keys; of two with one key, the better."""
    best = opinion.scores.ids if opinion.penalty == 1 else best_indices(logits, _PROPOSED)
    proposed: dict[bytes, int] = {}
    for token in best[:_PROPOSED].tolist():
        proposed.setdefault(opinion.member.vocabulary.key(token), token)
    return proposed
