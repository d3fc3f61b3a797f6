"""What a speech model needs to make a request of a window of audio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import MEL_FILTERS, Speech
from runtime.core.arrays import Array
from runtime.core.errors import OptionError, suggestion
from runtime.core.options import Options
from runtime.core.request import FRAMES_PER_POSITION, Features, Request
from runtime.inputs.spectrogram import MelTransform


@dataclass(frozen=True)
class SpeechInputs:
    spec: Speech
    transform: MelTransform
    positions: int  # of the decoder
    vocab_size: int
    members: int = 0  # of an ensemble, which all read the same window

    @classmethod
    def of(cls, bundle: Bundle) -> "SpeechInputs | None":
        spec, network = bundle.manifest.speech, bundle.manifest.network
        if spec is None or not (network.source_positions and network.target_positions):
            return None
        frames = FRAMES_PER_POSITION * network.source_positions
        filters = np.load(bundle.file(MEL_FILTERS), allow_pickle=False)
        transform = MelTransform(spec, filters, frames)
        return cls(spec, transform, network.target_positions, network.vocab_size)

    @property
    def first_timestamp(self) -> int:
        return self.spec.no_timestamps_token_id + 1

    @property
    def longest_context(self) -> int:
        """In tokens, of the prompt or earlier text that a window may follow."""
        return self.positions // 2 - 1

    def language_code(self, language: object) -> str | None:
        """From a code, an English name or a token. None if it is to be detected."""
        spec = self.spec
        if language is None or language == "auto":
            return None if spec.languages else "en"
        name = str(language).lower().strip("<|>")
        code = name if name in spec.languages else spec.language_names.get(name, name)
        if code in (spec.languages or ["en"]):
            return code
        if not spec.languages:
            raise OptionError(f"This model knows only English, and language is {language!r}.")
        hint = suggestion(name, [*spec.languages, *spec.language_names])
        raise OptionError(f"Unknown language {language!r}.{hint} model.languages has the codes.")

    def request(self, window: Array, prompt: Sequence[int], options: Options) -> Request:
        """Its output starts at 0, since the prompt changes once the language is known."""
        request = Request([], [*prompt], 0, self.max_length(len(prompt), options), options)
        request.features = Features.of_spectrogram(window)
        request.members = [replace(request) for _ in range(self.members)]
        return request

    def max_length(self, prompt_length: int, options: Options) -> int:
        """As in transformers, a Whisper's `max_length` leaves out the prompt."""
        new = options.max_new_tokens or options.max_length or self.positions
        return min(prompt_length + new, self.positions)
