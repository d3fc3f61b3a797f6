"""`Trials` for a model that reads audio."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert.case import Case
from convert.checkpoint.source import Checkpoint
from convert.parity.generations import Output
from convert.parity.reference import Reference
from convert.parity.report import Check
from convert.parity.samples import SAMPLES, Inputs
from convert.parity.speech_reference import UNFILTERED, SpeechReference, spectrogram
from runtime.core.arrays import Array
from runtime.core.errors import InputError
from runtime.inputs.audio import read_samples
from runtime.inputs.spectrogram import Spectrogram
from runtime.model import Model
from runtime.scheduler import calls
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.window import window_job

# Synthetic speech. Calibration takes every other clip, and so both English and another language.
_NAMES = ("en-council", "en-harbour", "en-recipe", "de-train", "es-library", "en-airline")
BUILT_IN_SPEECH = [Path(__file__).with_name("speech") / f"{name}.opus" for name in _NAMES]

_MOST_CLIPS = 8
_OUTPUT_TOKENS = 96
_FEATURE_TOLERANCE = 1e-3  # the values span 2, and fp32's rounding shows in the quietest
# Calibration holds every layer's activations. This is the encoder's layers times its width, summed
# over the clips: one clip of the largest Whisper.
_MEASURED_SIZE = 32 * 1280


class Clip(NamedTuple):
    name: str
    samples: Array  # at most one window


class SpeechTrials:
    def __init__(self, checkpoint: Checkpoint, inputs: Inputs, own: Sequence[Path]) -> None:
        """`own` is the user's recordings, if there are any."""
        assert checkpoint.speech is not None
        self.inputs = inputs
        self._checkpoint, self._extractor = checkpoint, checkpoint.speech.extractor
        self._is_own = bool(own)
        # Each recording's first window, then each one's second, and so on.
        windows = map(self._windows, (own or BUILT_IN_SPEECH)[:_MOST_CLIPS])
        clips = filter(None, chain.from_iterable(zip_longest(*windows)))
        self._clips = list(islice(clips, _MOST_CLIPS))

    def reference(self) -> Reference:
        return SpeechReference(self._checkpoint)

    def cases(self) -> list[Case]:
        texts = self.inputs.cases(SAMPLES)[:3]
        return [
            self._case(self._clips[at % len(self._clips)], x.target) for at, x in enumerate(texts)
        ]

    def long_cases(self, reference: Reference, others: Sequence[Case]) -> list[Case]:
        return []

    def prose_case(self) -> Case:
        return self._case(self._clips[0], self.inputs.prose_case().target)

    def natural_cases(self, reference: Callable[[], Reference], *, held_out: bool) -> list[Case]:
        config, clips, eager = self._checkpoint.config, self._clips, reference()
        most = max(1, _MEASURED_SIZE // (config.encoder_layers * config.d_model))
        length = min(_OUTPUT_TOKENS, config.max_target_positions // 2)
        start = eager.model.generation_config.decoder_start_token_id
        options = {"max_new_tokens": length, "num_beams": 1}
        return [
            self._case(clip, [start, *eager.generate(clip.samples, options).tokens[:-1]])
            for clip in (clips if held_out else clips[::2][:most])
        ]

    def prompts(self) -> list[Any]:
        return [clip.samples for clip in (self._clips if self._is_own else self._clips[:2])]

    def shown_prompts(self) -> list[tuple[str, Any]]:
        return [*self._clips[:2]]

    def search(self, model: Model, prompts: list[Any], options: dict[str, Any]) -> list[Output]:
        plan = Plan.of(model.processor, options | UNFILTERED | {"temperature": 0})
        jobs = []
        for samples, language in zip(prompts, plan.languages(len(prompts)), strict=True):
            with closing(Spectrogram(samples, plan.inputs.transform)) as ours:
                jobs.append(window_job(plan, ours.window(0, ours.frames), [], language))
        return [Output(x.prompt[1:] + x.tokens, x.score) for x in calls.run(model.scheduler, jobs)]

    def compare_features(self, model: Model) -> list[Check]:
        """Of each clip, and of all in a row, which is long enough to be read in parts."""
        assert model.processor.speech is not None
        recordings = [clip.samples for clip in self._clips]
        error = 0.0
        for samples in [*recordings, np.concatenate(recordings)]:
            theirs = spectrogram(self._extractor, samples).T
            with closing(Spectrogram(samples, model.processor.speech.transform)) as own:
                ours = own.read(0, own.frames)
            error = max(
                error, np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
            )
        failure = (
            f"The spectrogram differs from the feature extractor's by {error:.2g}, where "
            f"{_FEATURE_TOLERANCE:g} is allowed."
        )
        passed = error <= _FEATURE_TOLERANCE
        return [
            Check(
                "features", "log-mel spectrogram", f"error {error:.1e}", None if passed else failure
            )
        ]

    def _case(self, clip: Clip, target: list[int]) -> Case:
        return Case([], target, spectrogram(self._extractor, clip.samples))

    def _windows(self, path: Path) -> list[Clip]:
        size, blocks, count = self._extractor.n_samples, [], 0
        for block in read_samples(path, self._extractor.sampling_rate):
            blocks.append(block)
            if (count := count + len(block)) >= _MOST_CLIPS * size:
                break
        if not count:
            raise InputError(f"{path} is empty.")
        samples = np.concatenate(blocks)
        return [Clip(path.name, samples[at : at + size]) for at in range(0, count, size)]
