"""The options of `transcribe`. Where transformers has the same option, it has the same name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from runtime.core.errors import OptionError, suggestion
from runtime.core.options import OPTION_NAMES, Options, as_list, checked
from runtime.inputs.processor import InputProcessor
from runtime.inputs.speech import SpeechInputs
from runtime.text.tokenizer import Tokenizer

Temperature = Annotated[float, Meta(ge=0, le=100)]
Temperatures = Annotated[list[Temperature], Meta(min_length=1, max_length=16)]

# The options of `generate` that mean the same for each window of audio.
DECODING_OPTIONS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("num_beams", "length_penalty", "early_stopping", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
    *("begin_suppress_tokens", "renormalize_logits", "logits_processor"),
)
_USUAL = {
    "temperature": [0.0, 0.2, 0.4, 0.6, 0.8, 1.0],
    "compression_ratio_threshold": 1.35,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}


class SpeechOptions(msgspec.Struct, frozen=True, kw_only=True):
    language: str | list[str | None] | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: str = ""
    word_timestamps: bool = False
    return_timestamps: bool = True
    condition_on_prev_tokens: bool = False
    batched: bool = False
    batch_size: Annotated[int, Meta(ge=1, le=128)] | None = None

    temperature: Temperature | Temperatures = 0.0
    compression_ratio_threshold: Annotated[float, Meta(gt=0)] | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: Annotated[float, Meta(ge=0, le=1)] | None = None


@dataclass(frozen=True)
class Plan:
    """One call's checked options, with what its windows need of the model."""

    inputs: SpeechInputs
    tokenizer: Tokenizer
    options: SpeechOptions
    attempts: list[Options]  # one for each temperature
    prompt: list[int]

    @classmethod
    def of(cls, processor: InputProcessor, given: Mapping[str, Any]) -> "Plan":
        """`None` switches an option off, and leaves the language and the task to the checkpoint."""
        inputs, own = processor.speech, SpeechOptions.__struct_fields__
        if inputs is None:
            raise OptionError(
                "This model reads text, not audio. Call generate, or `tercet generate`."
            )
        for name in (name for name in given if name not in (*own, *DECODING_OPTIONS)):
            if name in OPTION_NAMES:
                raise OptionError(f"transcribe takes no {name}, which is an option of generate.")
            hint = suggestion(name, (*own, *DECODING_OPTIONS))
            raise OptionError(f"Unknown option {name!r}.{hint}")
        given = {x: y for x, y in given.items() if y is not None or x not in ("language", "task")}
        merged = _USUAL | inputs.spec.defaults | {x: given[x] for x in own if x in given}
        options = checked(merged, SpeechOptions)
        if options.task != "transcribe" and not inputs.spec.tasks:
            raise OptionError("This model knows only English, and cannot translate.")
        decoding = {"seed": 0} | {x: y for x, y in given.items() if x not in own}
        fixed = {"do_sample": True, "temperature": None, "num_return_sequences": None}
        attempts = _attempts(processor.options(decoding | fixed), as_list(options.temperature))
        prompt = _prompt_ids(options.prompt, processor.tokenizer, inputs)
        return cls(inputs, processor.tokenizer, options, attempts, prompt)

    @property
    def end_token(self) -> int:
        """The text tokens come before it, and the control tokens and timestamps after it."""
        return int(as_list(self.attempts[0].eos_token_id)[0])

    def languages(self, count: int) -> list[str | None]:
        """The code for each of several recordings, or None where it is to be detected."""
        language = self.options.language
        each = language if isinstance(language, list) else [language] * count
        if len(each) != count:
            raise OptionError(f"language has {len(each)} entries for {count} recordings.")
        return [self.inputs.language_code(x) for x in each]

    def text_of(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([x for x in tokens if x < self.end_token]).strip()


def _attempts(sampling: Options, temperatures: list[float]) -> list[Options]:
    """Beams search at temperature 0. At any other, one sample is drawn, with noise of its own."""
    replace, seed = msgspec.structs.replace, sampling.seed
    return [
        replace(sampling, temperature=x, num_beams=1, seed=None if seed is None else seed + index)
        if x
        else replace(sampling, do_sample=False)
        for index, x in enumerate(temperatures)
    ]


def _prompt_ids(prompt: str, tokenizer: Tokenizer, inputs: SpeechInputs) -> list[int]:
    most, text = inputs.longest_context, " " + prompt.strip()
    if not prompt.strip():
        return []
    if tokenizer.characters_past(text, most) or len(ids := tokenizer.encode(text)) > most:
        raise OptionError(f"The prompt is over the {most} tokens that fit. Shorten it.")
    for token in (x for x in ids if x in tokenizer.special or x >= inputs.first_timestamp):
        raise OptionError(f"The prompt holds the control token {tokenizer.codec.piece(token)}.")
    return ids
