"""`deepen`: members meet in the space of their shared tokens (after DeePEn, arXiv 2404.12715).

The method multiplies each member's probabilities by a matrix R of [vocabulary, anchors], which is
gigabytes. Here only the likeliest tokens' rows are computed. The other tokens share one row, that
of their mean direction.
"""

import math
from collections.abc import Sequence

import numpy as np

from runtime.backends.embeddings import read_embeddings
from runtime.core.arrays import Array, best_indices, log_sum_exp
from runtime.core.errors import OptionError
from runtime.core.scores import Scores, rank
from runtime.ensemble.members import Member, Opinion

_EXACT_ROWS = 64
_SHARPNESS = 100
_CHUNK = 4096  # rows of an embedding table at a time
_BETAS, _EPSILON, _DECAY = (0.9, 0.999), 1e-8, 0.01  # AdamW's


class _Space:
    """One member's R, with row v = softmax(directions[v] . anchors)."""

    def __init__(self, table: Array, anchors: Sequence[int]) -> None:
        self._directions = np.empty(table.shape, np.float32)
        chunks = [slice(start, start + _CHUNK) for start in range(0, len(table), _CHUNK)]
        for chunk in chunks:
            rows = table[chunk].astype(np.float32)
            self._directions[chunk] = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        self._anchors = self._directions[anchors]
        gram = self._anchors.T @ self._anchors  # a row of cosines has the norm sqrt(v' gram v)
        for chunk in chunks:
            rows = self._directions[chunk]
            norms = np.sqrt(((rows @ gram) * rows).sum(axis=1, keepdims=True))
            rows *= _SHARPNESS / norms.clip(1e-12)

    def rows(self, probabilities: Array) -> tuple[Array, Array]:
        """The likeliest tokens, and their rows of R followed by the row of all the others."""
        likely = best_indices(probabilities, _EXACT_ROWS)
        rest = probabilities.astype(np.float32)
        rest[likely] = 0
        mean = (rest / max(float(rest.sum()), 1e-30)) @ self._directions
        rows = np.vstack([self._directions[likely], mean]) @ self._anchors.T
        rows -= rows.max(axis=1, keepdims=True)
        np.exp(rows, out=rows)
        rows /= rows.sum(axis=1, keepdims=True)
        return likely, rows


class Deepen:
    def __init__(self, members: Sequence[Member], steps: int, learning_rate: float) -> None:
        first, *others = (member.vocabulary.ids for member in members)
        anchors = [key for key in first if all(key in other for other in others)]
        if len(anchors) < 2:
            raise OptionError("deepen needs members whose vocabularies have tokens in common.")
        self._spaces = {
            id(member): _Space(_embeddings(member), [member.vocabulary.ids[key] for key in anchors])
            for member in members
        }
        self._steps = steps
        self._learning_rate = learning_rate

    def __call__(self, nodes: Sequence[Sequence[Opinion]]) -> list[Scores]:
        return rank(np.stack([self._search(opinions) for opinions in nodes]).astype(np.float32))

    def _search(self, opinions: Sequence[Opinion]) -> Array:
        logits = opinions[0].logits().astype(np.float64)
        if logits.argmax() in opinions[0].member.vocabulary.ends:
            return logits
        parts, views = [], []
        for opinion in opinions:
            probabilities = _softmax(opinion.logits().astype(np.float64))
            likely, rows = self._spaces[id(opinion.member)].rows(probabilities)
            views.append((likely, rows.astype(np.float64)))
            parts.append(opinion.member.weight * _masses(probabilities, likely) @ views[-1][1])
        target = np.sum(parts, axis=0)
        return self._descend(logits, target / target.sum(), *views[0])

    def _descend(self, logits: Array, target: Array, likely: Array, rows: Array) -> Array:
        """AdamW on the leader's logits, to bring their image under R close to the target."""
        momentum, variance = np.zeros_like(logits), np.zeros_like(logits)
        for step in range(self._steps):
            probabilities = _softmax(logits)
            pulls = -rows @ (target / (_masses(probabilities, likely) @ rows)) / len(target)
            pull = np.full_like(logits, pulls[-1])
            pull[likely] = pulls[:-1]
            gradient = probabilities * (pull - probabilities @ pull)
            momentum += (1 - _BETAS[0]) * (gradient - momentum)
            variance += (1 - _BETAS[1]) * (gradient * gradient - variance)
            mean, square = (
                x / (1 - beta ** (step + 1))
                for x, beta in zip((momentum, variance), _BETAS, strict=True)
            )
            rate = self._learning_rate * (1 / 4 + 3 / 8 * (1 + math.cos(math.pi * step / 10)))
            logits = logits * (1 - rate * _DECAY) - rate * mean / (np.sqrt(square) + _EPSILON)
        return logits


def _embeddings(member: Member) -> Array:
    with member.bundle.verified():  # it may have been replaced since the member was loaded
        return read_embeddings(member.bundle)


def _masses(probabilities: Array, likely: Array) -> Array:
    own = probabilities[likely]
    return np.append(own, max(0.0, 1 - own.sum()))


def _softmax(logits: Array) -> Array:
    return np.asarray(np.exp(logits - log_sum_exp(logits)))
