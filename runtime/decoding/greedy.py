"""Greedy decoding and sampling: each sequence takes one token at a time, whatever the others do."""

from collections.abc import Sequence

from runtime.backends.step import Scores
from runtime.decoding.search import Ending, Path, Search
from runtime.request import Request
from runtime.text.tokenizer import Tokenizer


class GreedySearch(Search):
    """Takes the best token, after adding noise when sampling."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer, request.options.num_return_sequences)

    def advance(self, scores: Sequence[Scores]) -> None:
        paths = []
        for path, raw, (ids, values) in zip(
            self.paths, scores, self._choices(scores, 1), strict=True
        ):
            if not len(ids):
                continue
            best = 0
            if self._sampler is not None:
                best = (values + self._sampler.noise(ids, len(path.history), path.lane)).argmax()
            token = int(ids[best])
            history, score = (*path.history, token), path.score + raw.log_prob(token)
            if reason := self._finish_reason(history):
                self.endings = [*self.endings, Ending(score, history, reason)]
            else:
                node = self.request.tree.child(path.node, token)
                paths.append(Path(node, history, score, path.lane))
        self.paths = paths
