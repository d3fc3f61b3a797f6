"""Eager transformers' answers for a Whisper model."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convert.case import Case
from convert.checkpoint.source import Checkpoint
from convert.errors import reading
from convert.parity.reference import Generation, Reference
from runtime.core.arrays import Array

# Parity compares first attempts, so no checkpoint's threshold may drop one.
UNFILTERED = dict.fromkeys(
    ["compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"]
)


class SpeechReference(Reference):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        assert checkpoint.speech is not None
        self._speech = checkpoint.speech
        for layer in (self.model.get_encoder().conv1, self.model.get_encoder().conv2):
            layer.stride = getattr(layer, "base_layer", layer).stride  # which a LoRA layer hides
        settings = vars(self.model.generation_config)
        settings.update(UNFILTERED)
        for name, value in checkpoint.speech.generation.items():  # without which it cannot run
            if settings.get(name) is None and name not in UNFILTERED:
                settings[name] = value
        older = (
            getattr(x, "forced_decoder_ids", None)
            for x in (self.model.generation_config, self.model.config)
        )
        if settings["is_multilingual"] and not (any(older) or settings.get("task")):
            settings["task"] = "transcribe"  # or transformers would leave the model to choose

    @torch.no_grad()
    def tensors(self, case: Case, scored: list[int]) -> dict[str, Array]:
        found = super().tensors(case, scored)
        layers = self.model.get_decoder()(
            input_ids=torch.tensor([case.target]),
            encoder_hidden_states=torch.from_numpy(found["last_hidden_state"])[None],
            output_attentions=True,
        ).cross_attentions
        heads = [layers[layer][0, head] for layer, head in self._speech.alignment_heads]
        return found | {"alignment": torch.stack(heads).numpy()}

    def logits(self, cases: Sequence[Case]) -> list[torch.Tensor]:
        """One at a time, since eager attention over a window takes much memory."""
        return [self.last_logits(case, len(case.target)) for case in cases]

    def generate(self, prompt: Any, options: dict[str, Any]) -> Generation:
        """From a window's samples. Its tokens are all those after the start token."""
        features = torch.from_numpy(spectrogram(self._speech.extractor, prompt))[None]
        with reading("the generation settings with transformers"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = self.model.generate(
                features,
                temperature=0.0,
                return_timestamps=True,
                force_unique_generate_call=True,
                return_dict_in_generate=True,
                output_scores=True,
                **options,
            )
        tokens = output.sequences[0, 1:].tolist()
        if options["num_beams"] > 1:
            return Generation(prompt, options, tokens, [], float(output.sequences_scores[0]))
        steps = [step[0].numpy() for step in output.scores]
        ids = np.arange(len(steps[0]))
        given = [np.where(ids == x, 0, -np.inf) for x in tokens[: len(tokens) - len(steps)]]
        return Generation(prompt, options, tokens, given + steps, None)


def spectrogram(extractor: Any, samples: Array) -> Array:
    """transformers' own. Audio that is shorter than a window is padded to one."""
    padding = "max_length" if len(samples) < extractor.n_samples else "longest"
    made = extractor(
        samples, sampling_rate=extractor.sampling_rate, truncation=False, padding=padding
    )
    return np.ascontiguousarray(made.input_features[0], np.float32)
