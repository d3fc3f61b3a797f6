"""`mean` and `product`, for members with one vocabulary."""

from collections.abc import Sequence

import numpy as np

from runtime.core.arrays import Array, log_sum_exp
from runtime.core.scores import Mixer, Scores, Share, rank
from runtime.ensemble.members import Opinion


def combine(nodes: Sequence[Sequence[Opinion]], *, vocab_size: int, mean: bool) -> list[Scores]:
    by_member = list(zip(*nodes, strict=True))
    if mixer := _common_mixer(by_member):
        return mixer.mix([_share(opinions) for opinions in by_member], vocab_size, mean)
    totals = np.empty((len(nodes), vocab_size), np.float32)
    for total, opinions in zip(totals, nodes, strict=True):  # a row at a time stays in the cache
        parts = [(x.member.weight, _log_probs(x)[:vocab_size]) for x in opinions]
        total[:] = sum(weight * (np.exp(part) if mean else part) for weight, part in parts)
        if mean:
            with np.errstate(divide="ignore"):
                np.log(total, out=total)
    return rank(totals)


def _log_probs(opinion: Opinion) -> Array:
    logits = opinion.logits()
    return logits - (opinion.scores.log_sum_exp if opinion.penalty == 1 else log_sum_exp(logits))


def _common_mixer(by_member: Sequence[Sequence[Opinion]]) -> Mixer | None:
    """A device that can do the work, if each member's logits are there in one piece."""
    mixers = [opinions[0].scores.table.mixer for opinions in by_member]
    if None in mixers or len({mixer and mixer.place for mixer in mixers}) > 1:
        return None
    for opinions in by_member:
        if any(x.scores.table is not opinions[0].scores.table or x.penalty != 1 for x in opinions):
            return None
    return mixers[0]


def _share(opinions: Sequence[Opinion]) -> Share:
    rows = [opinion.scores.row for opinion in opinions]
    log_sum_exps = [opinion.scores.log_sum_exp for opinion in opinions]
    return Share(opinions[0].scores.table, rows, log_sum_exps, opinions[0].member.weight)
