"""What a Whisper checkpoint says beside its network: its features, languages and control tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from convert.checkpoint.hub import Location
from convert.checkpoint.tensors import read_json
from convert.errors import CheckpointError, reading
from runtime.bundle.manifest import MEL_FILTERS, Speech
from runtime.core.request import FRAMES_PER_POSITION

EXTRACTOR_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"  # where version 5 saves the same, under a key

_ENGLISH_ONLY_TOKENS = 51864
_TOKEN_SETTINGS = (
    "is_multilingual",
    "lang_to_id",
    "task_to_id",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "max_initial_timestamp_index",
)
_DEFAULTS = (
    "language",
    "task",
    "compression_ratio_threshold",
    "logprob_threshold",
    "no_speech_threshold",
    "condition_on_prev_tokens",
)


@dataclass(frozen=True)
class SpeechSettings:
    extractor: Any  # transformers' `WhisperFeatureExtractor`
    generation: dict[str, Any]  # Whisper's own part of the generation config, made whole
    spec: Speech
    notes: list[str]

    @property
    def alignment_heads(self) -> list[list[int]]:
        return sorted(self.generation["alignment_heads"])

    def write(self, folder: Path) -> Speech:
        np.save(folder / MEL_FILTERS, self.extractor.mel_filters.T.astype(np.float32, order="C"))
        return self.spec


def read_speech_settings(
    config: Any, given: dict[str, Any], tokenizer: Any, places: Iterable[Location]
) -> SpeechSettings:
    """`given` is the generation config. The first of `places` with a feature extractor gives it."""
    extractor, notes = _extractor(config, places), []
    with reading("the checkpoint's speech settings"):
        generation = {
            x: given[x] for x in (*_TOKEN_SETTINGS, *_DEFAULTS) if given.get(x) is not None
        }
        generation = _from_tokenizer(config, tokenizer, generation) | generation
        generation["alignment_heads"] = heads = given.get("alignment_heads") or []
        depth, count = config.decoder_layers, config.decoder_attention_heads
        # A distilled model often keeps its teacher's list, which names layers that it lacks.
        if not heads or not all(0 <= layer < depth and 0 <= head < count for layer, head in heads):
            upper = range(depth // 2, depth)
            generation["alignment_heads"] = [[x, head] for x in upper for head in range(count)]
            notes.append(
                "The checkpoint names no usable alignment_heads, so word times come from all the "
                "heads of the decoder's upper half, which is less precise."
            )
        spec = _spec(config, given, generation, extractor)
    if language := spec.defaults.get("language"):
        notes.append(f"The checkpoint sets the language to {language}. language='auto' detects it.")
    return SpeechSettings(extractor, generation, spec, notes)


def _extractor(config: Any, places: Iterable[Location]) -> Any:
    """A Trainer's checkpoint may have none, and then has Whisper's usual one."""
    settings = next(filter(None, map(_extractor_settings, places)), {})
    with reading("the feature extractor's settings"):
        # Dither is random noise, which is meant for training alone.
        settings = {"feature_size": config.num_mel_bins} | settings | {"dither": 0.0}
        extractor = transformers.WhisperFeatureExtractor.from_dict(settings)
    made = extractor.feature_size, extractor.n_samples // extractor.hop_length
    taken = config.num_mel_bins, FRAMES_PER_POSITION * config.max_source_positions
    if made != taken:
        raise CheckpointError(
            f"The feature extractor makes {made[0]} mel bands by {made[1]} frames, and the model "
            f"takes {taken[0]} by {taken[1]}. Save the model's own {EXTRACTOR_FILE} beside it."
        )
    return extractor


def _extractor_settings(place: Location) -> dict[str, Any]:
    place.fetch([[_PROCESSOR_FILE, EXTRACTOR_FILE]])
    nested, plain = (
        read_json(path) if path.is_file() else {}
        for path in (place.folder / _PROCESSOR_FILE, place.folder / EXTRACTOR_FILE)
    )
    return dict(nested.get("feature_extractor") or plain)


def _from_tokenizer(config: Any, tokenizer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Early checkpoints, and many fine-tunes of them, do not list these tokens."""
    ids = tokenizer.get_vocab()
    if "<|notimestamps|>" not in ids:
        raise CheckpointError(
            "The tokenizer is not Whisper's. Name the right one with --tokenizer."
        )
    found = {
        "is_multilingual": config.vocab_size != _ENGLISH_ONLY_TOKENS,
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "prev_sot_token_id": ids["<|startofprev|>"],
    }
    if given.get("no_timestamps_token_id", ids["<|notimestamps|>"]) != ids["<|notimestamps|>"]:
        raise CheckpointError(
            "The tokenizer's control tokens are not those in generation_config.json, so it is "
            "another Whisper's. Name the right one with --tokenizer."
        )
    if (found | given)["is_multilingual"]:
        found["lang_to_id"] = {x: ids[x] for code in LANGUAGES if (x := f"<|{code}|>") in ids}
        found["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return found


def _spec(config: Any, given: dict[str, Any], generation: dict[str, Any], extractor: Any) -> Speech:
    tokens = generation if generation["is_multilingual"] else {"lang_to_id": {}, "task_to_id": {}}
    languages = {name.strip("<|>"): token for name, token in tokens["lang_to_id"].items()}
    defaults = {name: generation[name] for name in _DEFAULTS if name in generation}
    if defaults.keys().isdisjoint(["language", "task"]):  # then an older setting counts
        forced = given.get("forced_decoder_ids")
        forced = getattr(config, "forced_decoder_ids", None) if forced is None else forced
        ids = [token for _, token in forced or ()]
        for option, choices in (("language", languages), ("task", tokens["task_to_id"])):
            if chosen := [name for name, token in choices.items() if token in ids]:
                defaults[option] = chosen[0]
    spec = {
        **{name: getattr(extractor, name) for name in ("sampling_rate", "n_fft", "hop_length")},
        "no_timestamps_token_id": generation["no_timestamps_token_id"],
        "prev_sot_token_id": generation["prev_sot_token_id"],
        "max_initial_timestamp_index": generation.get("max_initial_timestamp_index"),
        "median_filter_width": config.median_filter_width,
        "languages": languages,
        "language_names": TO_LANGUAGE_CODE,
        "tasks": tokens["task_to_id"],
        "defaults": defaults,
    }
    return msgspec.convert(spec, Speech)
