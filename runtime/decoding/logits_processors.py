"""Logits processors: the options that ban, force or penalise tokens, in transformers' order."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from runtime.core.arrays import Array, best_indices, log_sum_exp
from runtime.core.errors import CallerError, OptionError
from runtime.core.options import as_list
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.decoding.ngrams import earlier_ends

History = tuple[int, ...]  # the decoder's tokens so far, prompt included
Choices = tuple[Array, Array]  # token ids, and their processed scores
States = tuple[Any, ...]  # one for each stateful processor


class LogitsProcessors:
    def __init__(self, request: Request) -> None:
        options = self._options = request.options
        start = len(request.prompt)
        self._ends = set(as_list(options.eos_token_id))
        self._min_length = options.min_length
        if options.min_new_tokens is not None:
            self._min_length = start + options.min_new_tokens
        self._last_length = request.max_length - 1
        self._begin_length = start + (start == 1 and options.forced_bos_token_id is not None)
        # An ensemble's members apply the penalty to their own logits.
        self._penalty = 1.0 if request.members else options.repetition_penalty
        self._suppressed = set(options.suppress_tokens or ())
        self._processors = options.processors
        self._stateful = request.stateful_processors
        self._on_log_probs = options.num_beams > 1
        self._renormalize = options.renormalize_logits and self._on_log_probs

        phrases = [tuple(ids) for ids in options.bad_words_ids or ()]
        phrases = [ids for ids in phrases if len(ids) > 1 or ids[0] not in self._ends]
        if size := options.encoder_no_repeat_ngram_size:
            read = request.source or request.prompt
            phrases += [tuple(read[at : at + size]) for at in range(len(read) - size + 1)]
        self._banned_after: dict[History, set[int]] = defaultdict(set)
        for phrase in phrases:
            self._banned_after[phrase[:-1]].add(phrase[-1])
        self._context_sizes = {len(context) for context in self._banned_after}

    def start(self) -> States:
        return tuple(processor.start() for processor in self._stateful)

    def advance(self, states: States, token: int) -> States:
        if not states:
            return states
        pairs = zip(self._stateful, states, strict=True)
        return tuple(processor.advance(state, token) for processor, state in pairs)

    def choices(
        self,
        scores: Sequence[Scores],
        histories: Sequence[History],
        count: int | None,
        states: Sequence[States],
    ) -> list[Choices]:
        """For each sequence, the best `count` tokens in order, or for None all in any order."""
        pairs = list(zip(scores, histories, strict=True))
        if self._processors or self._stateful:
            rows = [
                self._by_states(self._whole(*pair), own)
                for pair, own in zip(pairs, states, strict=True)
            ]
            return [self._select(row, count) for row in self._by_caller(rows, histories)]
        if count is None or self._renormalize:
            return [self._select(self._whole(*pair), count) for pair in pairs]
        return [
            self._from_candidates(*pair, count) or self._select(self._whole(*pair), count)
            for pair in pairs
        ]

    def keeps_best(self, token: int, history: History) -> bool:
        """Whether the built-in processors are sure to leave the model's best token the best."""
        return (
            self._penalty == 1 and not self._forced(history) and token not in self._banned(history)
        )

    def allows(self, history: History, phrase: Sequence[int]) -> bool:
        """Whether no token of a phrase is banned where it would stand."""
        return not any(
            token in self._banned((*history, *phrase[:index])) for index, token in enumerate(phrase)
        )

    def _from_candidates(self, scores: Scores, history: History, count: int) -> Choices | None:
        """The choices from the step's candidates alone, if no other token can be among them."""
        forced, banned = self._forced(history), self._banned(history)
        if forced:
            allowed = [token for token in forced if token not in banned]
            return np.array(allowed, np.int64), np.zeros(len(allowed), np.float32)
        if self._penalty < 1:  # it raises tokens from anywhere in the vocabulary
            return None
        ids, values = scores.ids, scores.values
        if self._on_log_probs:
            values = values - scores.log_sum_exp
        if self._penalty == 1 and count <= len(ids) and banned.isdisjoint(ids[:count].tolist()):
            return ids[:count], values[:count]
        floor, tokens = values[-1], ids.tolist()
        seen = set(history) if self._penalty != 1 else ()
        values = self._edit(values, _positions(tokens, seen), _positions(tokens, banned))
        best = best_indices(values, count)
        if len(best) < count or not values[best[-1]] >= floor:
            return None
        return ids[best], values[best]

    def _whole(self, scores: Scores, history: History) -> Array:
        values = scores.logits()
        if forced := self._forced(history):
            values = np.full_like(values, -np.inf)
            values[forced] = 0
        elif self._on_log_probs:
            values = values - scores.log_sum_exp
        seen = set(history) if self._penalty != 1 else ()
        size = len(values)
        banned = [token for token in self._banned(history) if token < size]
        return self._edit(values, [token for token in seen if token < size], banned)

    def _edit(self, values: Array, seen: list[int], banned: list[int]) -> Array:
        values = penalise(values, seen, self._penalty)
        values[banned] = -np.inf
        return values

    def _forced(self, history: History) -> list[int]:
        options = self._options
        if len(history) == self._last_length and options.forced_eos_token_id is not None:
            return as_list(options.forced_eos_token_id)
        return as_list(options.forced_bos_token_id) if len(history) == 1 else []

    def _banned(self, history: History) -> set[int]:
        length, options = len(history), self._options
        banned = set(self._suppressed)
        if length == self._begin_length:
            banned.update(options.begin_suppress_tokens or ())
        if self._forced(history):  # forcing overrides the bans below, but not those above
            return banned
        if length < self._min_length:
            banned |= self._ends
        for size in self._context_sizes:
            if size <= length:
                banned.update(self._banned_after.get(history[length - size :], ()))
        if options.no_repeat_ngram_size:
            banned.update(_repeating(history, options.no_repeat_ngram_size))
        return banned

    def _select(self, values: Array, count: int | None) -> Choices:
        if self._renormalize and not self._options.do_sample:
            values = values - log_sum_exp(values)
        ids = np.arange(len(values)) if count is None else best_indices(values, count)
        ids = ids[values[ids] > -np.inf]
        return ids, values[ids]

    def _by_states(self, values: Array, states: States) -> Array:
        for processor, state in zip(self._stateful, states, strict=True):
            values = processor.process(state, values)
        return values

    def _by_caller(self, rows: list[Array], histories: Sequence[History]) -> Iterable[Array]:
        if not self._processors:
            return rows
        # Processors may count on one row per beam, even while fewer beams are alive.
        filler = self._options.width - len(rows)
        ids = np.array([*histories, *[histories[0]] * filler], np.int64)
        values = np.stack([*rows, *[rows[0]] * filler])
        wrapped = _from_transformers(self._options.logits_processor)
        for processor in self._processors:
            arguments = [ids, values]
            if wrapped or _from_transformers(processor):
                arguments = [sys.modules["torch"].from_numpy(array) for array in arguments]
            try:
                result = processor(*arguments)
            except BaseException as error:
                raise CallerError(error) from None
            if getattr(result, "shape", None) != values.shape:
                raise OptionError(f"A logits_processor must return scores of shape {values.shape}.")
            values = np.asarray(result).astype(np.float32)
        return values[: len(rows)]


def penalise(values: Array, seen: list[int], penalty: float) -> Array:
    """A copy of `values` with the repetition penalty applied at the indices `seen`."""
    values = values.copy()
    if seen:
        old = values[seen]
        values[seen] = np.where(old < 0, old * penalty, old / penalty)
    return values


def _positions(tokens: list[int], wanted: Collection[int]) -> list[int]:
    return [index for index, token in enumerate(tokens) if token in wanted] if wanted else []


def _repeating(history: History, size: int) -> Sequence[int]:
    """The tokens that would complete an n-gram which `history` already holds."""
    if size == 1:
        return history
    return [history[at] for at in earlier_ends(history, size - 1)]


def _from_transformers(processor: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)
