"""Greedy decoding and sampling: each sequence takes one token at a time, whatever the others do."""

from collections.abc import Sequence
from math import isfinite

import numpy as np

from runtime.core.request import Request
from runtime.core.scores import CANDIDATES, Scores
from runtime.decoding.logits_processors import Choices
from runtime.decoding.search import Ending, Path, Search
from runtime.text.tokenizer import Tokenizer


class GreedySearch(Search):
    """Takes the best token, after adding noise when sampling."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        first = request.first_sample
        super().__init__(request, tokenizer, range(first, first + request.options.width))

    def advance(self, scores: Sequence[Scores]) -> None:
        if self.request.argmax_only and (token := self._clear_best(scores[0])) is not None:
            (path,), self.paths, self.alternates = self.paths, [], []
            self._extend(path, (token,), 0.0)
            return
        # A phrase can be banned only once it is spelt out, so others must be at hand.
        count = CANDIDATES if scores[0].phrases else 2 if self._margin else 1
        steps = list(zip(self.paths, scores, self._choices(scores, count), strict=True))
        self.paths, self.alternates = [], []
        for path, raw, choices in steps:
            ids, values = (
                self._without_banned_phrases(choices, path, raw) if raw.phrases else choices
            )
            if not len(ids):
                continue
            best = 0
            if self._sampler is not None:
                values = values + self._sampler.noise(ids, len(path.history), path.lane)
                best = int(values.argmax())
            choice = int(ids[best])
            if self._margin:
                close = ids[values > values[best] - self._margin].tolist()
                child = self.request.tree.child
                self.alternates += [
                    child(path.node, token) for token in close[:3] if token != choice
                ]
            # It is minus infinity if an option forced a token that had no chance.
            gain = 0 if self.request.argmax_only else raw.log_prob(choice)
            tokens = raw.phrases.get(choice, (choice,)) if raw.phrases else (choice,)
            self._extend(path, tokens, path.score + (gain if isfinite(gain) else 0))

    def _clear_best(self, scores: Scores) -> int | None:
        """The model's best token, if nothing can change that choice. This is the usual step."""
        token, values = scores.ids.item(0), scores.values
        if self._margin and (len(values) < 2 or values.item(0) - values.item(1) < self._margin):
            return None
        is_kept = self._logits_processors.keeps_best(token, self.paths[0].history)
        return token if is_kept and not scores.phrases else None

    def _extend(self, path: Path, tokens: Sequence[int], score: float) -> None:
        node, history, states = path.node, path.history, path.states
        for token in tokens:
            history = (*history, token)
            if reason := self._finish_reason(history):
                self.endings = [*self.endings, Ending(score, history, reason)]
                return
            node = self.request.tree.child(node, token)
            states = self._logits_processors.advance(states, token)
        self.paths.append(Path(node, history, score, path.lane, states))

    def _without_banned_phrases(self, choices: Choices, path: Path, raw: Scores) -> Choices:
        (ids, values), phrases = choices, raw.phrases or {}
        allowed = [
            self._logits_processors.allows(path.history, phrases.get(id, ())) for id in ids.tolist()
        ]
        kept = np.flatnonzero(allowed)
        return ids[kept], values[kept]
