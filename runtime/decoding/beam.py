"""Beam search, by transformers' rules for keeping, finishing and stopping."""

from collections.abc import Sequence

from runtime.core.arrays import best_indices
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node
from runtime.decoding.search import Ending, Path, Search
from runtime.text.tokenizer import Tokenizer

Candidate = tuple[float, Path, int]  # its score, the beam that it extends, and its token


class BeamSearch(Search):
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer, lanes=range(1))
        self._options = request.options
        self._beams = request.options.num_beams
        # Enough that a full set of beams goes on, even if every end token is among them.
        self._considered = max(2, 1 + len(self._ends)) * self._beams

    def advance(self, scores: Sequence[Scores]) -> None:
        length = len(self.paths[0].history) + 1
        paths: list[Path] = []
        endings = []
        candidates = self._candidates(scores)
        for rank, (score, path, token) in enumerate(candidates):
            history = (*path.history, token)
            reason = self._finish_reason(history)
            if reason is None:
                node = self.request.tree.child(path.node, token)
                states = self._logits_processors.advance(path.states, token)
                paths.append(Path(node, history, score, len(paths), states))
                if len(paths) == self._beams:
                    self.alternates = self._alternates(candidates[rank + 1 :], score - self._margin)
                    break
            elif rank < self._beams:
                endings.append(Ending(self._penalised(score, length), history, reason))
        if endings:
            merged = sorted(self.endings + endings, key=lambda ending: -ending.score)
            self.endings = merged[: self._beams]
        self.paths = paths if paths and self._can_improve(paths[0].score, length) else []

    def _candidates(self, scores: Sequence[Scores]) -> list[Candidate]:
        """The continuations worth considering, best first."""
        count, sampler = self._considered, self._sampler
        candidates: list[Candidate] = []
        keys: list[float] = []
        for path, (ids, values) in zip(self.paths, self._choices(scores, count), strict=True):
            if sampler is not None:
                # The largest noisy scores are a draw without replacement.
                noisy = path.score + values + sampler.noise(ids, len(path.history), path.lane)
                drawn = best_indices(noisy, count)
                ids, values = ids[drawn], values[drawn]
                keys += noisy[drawn].tolist()
            pairs = zip(values.tolist(), ids.tolist(), strict=True)
            candidates += [(path.score + value, path, token) for value, token in pairs]
        if sampler is not None:
            order = sorted(range(len(keys)), key=keys.__getitem__, reverse=True)
            candidates = [candidates[index] for index in order[:count]]
        return sorted(candidates, key=lambda candidate: -candidate[0])[:count]

    def _alternates(self, passed_over: Sequence[Candidate], least: float) -> list[Node]:
        child = self.request.tree.child
        return [child(path.node, token) for score, path, token in passed_over if score > least]

    def _can_improve(self, best_score: float, length: int) -> bool:
        options = self._options
        if len(self.endings) < self._beams:
            return True
        if options.early_stopping is True:
            return False
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self.request.max_length
        return self._penalised(best_score, length) > self.endings[-1].score

    def _penalised(self, score: float, length: int) -> float:
        return float(score / (length - len(self.request.prompt)) ** self._options.length_penalty)
