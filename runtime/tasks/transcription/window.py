"""Decoding one window of audio: its language, its text, the temperature fallback and its alignment.

All of these are steps of one job, so the encoder runs once.
"""

from collections.abc import Generator, Sequence
from math import exp
from typing import Any, NamedTuple

from runtime.core.arrays import Array
from runtime.core.options import Options
from runtime.core.step import Batch
from runtime.decoding.beam import BeamSearch
from runtime.decoding.greedy import GreedySearch
from runtime.decoding.search import Hypothesis
from runtime.decoding.strategy import Strategy
from runtime.decoding.timestamps import TimestampRules
from runtime.scheduler.job import Job
from runtime.tasks.transcription.confidence import MeanLogProb, NextToken, compression_ratio
from runtime.tasks.transcription.options import Plan


class Decoded(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # with the end token, if it came
    score: float
    language: str
    temperature: float
    is_silent: bool
    alignment: Array | None = None  # [heads, tokens but the last, source], for word timestamps


def window_job(plan: Plan, window: Array, context: Sequence[int], language: str | None) -> Job:
    """Its result is a `Decoded`. `context` is the text that the window follows."""
    decoding = _Decoding(plan, window, context, language)
    stages = decoding.stages()

    def follow(result: Any, batch: Batch) -> Strategy | None:
        try:
            return stages.send(result)
        except StopIteration as end:
            decoded: Decoded = end.value
        if plan.options.word_timestamps and not decoded.is_silent:
            scores = batch.align(job.request, [*decoded.prompt, *decoded.tokens[:-1]])
            decoded = decoded._replace(alignment=scores[:, len(decoded.prompt) :])
        job.finish(decoded)
        return None

    job = Job(decoding.request, lambda _: next(stages), follow=follow)
    return job


class _Decoding:
    def __init__(
        self, plan: Plan, window: Array, context: Sequence[int], language: str | None
    ) -> None:
        self._plan, self._spec, self._language = plan, plan.inputs.spec, language
        start = plan.attempts[0].decoder_start_token_id
        assert start is not None
        self._start = [self._spec.prev_sot_token_id, *context, start] if context else [start]
        # Until the language is known, any other gives the request its size.
        stand_in = language or next(iter(self._spec.languages))
        self.request = plan.inputs.request(window, self._prompt(stand_in), plan.attempts[0])
        if plan.options.return_timestamps:
            rules = TimestampRules(
                plan.inputs.first_timestamp, plan.end_token, self._spec.max_initial_timestamp_index
            )
            self.request.stateful_processors = [rules]

    def stages(self) -> Generator[Strategy, Any, Decoded]:
        """Yields each strategy, and is sent its result."""
        request, language, codes = self.request, self._language, self._spec.languages
        if language is None:
            log_probs = yield NextToken(request, self._start[-1:], list(codes.values()))
            language = list(codes)[int(log_probs.argmax())]
        request.prompt = self._prompt(language)
        for options in self._plan.attempts:
            request.options = options
            search = BeamSearch if options.num_beams > 1 else GreedySearch
            (best,) = yield search(request, self._plan.tokenizer)
            tokens = best.token_ids[len(request.prompt) :]
            is_unlikely = yield from self._is_unlikely(best, tokens, options)
            is_silent = is_unlikely and (yield from self._has_no_speech())
            if is_silent or not (is_unlikely or self._is_repetitive(tokens)):
                break
        temperature = options.temperature if options.do_sample else 0
        return Decoded(request.prompt, tokens, best.score, language, temperature, is_silent)

    def _prompt(self, language: str) -> list[int]:
        spec, options = self._spec, self._plan.options
        steering = [spec.languages[language], spec.tasks[options.task]] if spec.languages else []
        untimed = [] if options.return_timestamps else [spec.no_timestamps_token_id]
        return [*self._start, *steering, *untimed]

    def _is_unlikely(
        self, best: Hypothesis, tokens: list[int], options: Options
    ) -> Generator[Strategy, Any, bool]:
        if (threshold := self._plan.options.logprob_threshold) is None:
            return False
        # Banning tokens only makes the others likelier, so the search's own score may settle it.
        total = (
            best.score * len(tokens) ** options.length_penalty
            if options.num_beams > 1
            else best.score
        )
        only_bans = options.repetition_penalty == 1 and not options.processors
        if only_bans and total >= threshold * len(tokens):
            return False
        return bool((yield MeanLogProb(self.request, tokens)) < threshold)

    def _has_no_speech(self) -> Generator[Strategy, Any, bool]:
        if (threshold := self._plan.options.no_speech_threshold) is None:
            return False
        no_speech = self._spec.no_timestamps_token_id - 1
        (log_prob,) = yield NextToken(self.request, self._start, [no_speech])
        return exp(log_prob) > threshold

    def _is_repetitive(self, tokens: list[int]) -> bool:
        most = self._plan.options.compression_ratio_threshold
        return most is not None and compression_ratio(tokens, self._plan.inputs.vocab_size) > most
