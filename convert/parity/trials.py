"""What calibration and parity try a model on: text or speech, behind one interface."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from convert.case import Case
from convert.checkpoint.source import Checkpoint
from convert.checkpoint.tokenizers.loading import SourceTokenizer
from convert.parity.generations import Output
from convert.parity.reference import Reference
from convert.parity.report import Check
from convert.parity.samples import Inputs
from convert.parity.speech_trials import SpeechTrials
from convert.parity.text_trials import TextTrials
from convert.settings import Settings
from runtime.bundle.manifest import Network
from runtime.core.errors import OptionError
from runtime.model import Model


class Trials(Protocol):
    inputs: Inputs

    def reference(self) -> Reference:
        """Loads the eager model."""

    def cases(self) -> list[Case]:
        """Of several lengths, with arbitrary tokens for the decoder."""

    def long_cases(self, reference: Reference, others: Sequence[Case]) -> list[Case]:
        """One that is longer than any sliding window, if the others are not."""

    def prose_case(self) -> Case:
        """Enough to show which of a layer's inputs are large."""

    def natural_cases(self, reference: Callable[[], Reference], *, held_out: bool) -> list[Case]:
        """Sequences like those that the model will see: prompts, or sources with their outputs.

        Calibration takes every other sample, and the gate takes them all, the others first.
        """

    def prompts(self) -> list[Any]:
        """To generate from."""

    def shown_prompts(self) -> list[tuple[str, Any]]:
        """A few whose outputs the report prints, each with its label."""

    def search(self, model: Model, prompts: list[Any], options: dict[str, Any]) -> list[Output]:
        """By the route that users' calls take."""

    def compare_features(self, model: Model) -> list[Check]:
        """Of whatever the runtime computes ahead of the encoder, other than token ids."""


def trials_for(
    checkpoint: Checkpoint,
    tokenizer: SourceTokenizer | None,
    network: Network,
    settings: Settings,
    start: list[int],
) -> Trials:
    """`start` is the token, if any, with which the decoder's cases begin."""
    inputs = Inputs(tokenizer, network, start)
    if checkpoint.speech is None:
        if settings.audio_samples:
            raise OptionError("--samples holds audio, and this model reads text.")
        return TextTrials(checkpoint, inputs, network, settings.samples)
    if settings.samples:
        raise OptionError("For a speech model, --samples takes an audio file or a folder of them.")
    return SpeechTrials(checkpoint, inputs, settings.audio_samples)
