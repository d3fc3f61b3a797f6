"""Decoding options, with the names and meanings of transformers' `GenerationConfig`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from runtime.core import limits
from runtime.core.errors import OptionError, brief, suggestion
from runtime.core.limits import TokenId

Count = Annotated[int, Meta(ge=0)]
Length = Annotated[int, Meta(ge=1)]
Width = Annotated[int, Meta(ge=1, le=limits.MAX_BEAMS)]
Share = Annotated[float, Meta(ge=0, le=1)]
Phrase = Annotated[str, Meta(min_length=1)]
TokenIds = Annotated[list[TokenId], Meta(min_length=1)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    max_new_tokens: Annotated[int, Meta(ge=1, le=limits.MAX_NEW_TOKENS)] | None = None
    max_length: Length | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    stop_strings: Phrase | list[Phrase] | None = None

    num_beams: Width = 1
    num_return_sequences: Width = 1
    length_penalty: Annotated[float, Meta(ge=-32, le=32)] = 1.0
    early_stopping: bool | Literal["never"] = False

    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    min_p: Share | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None

    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: list[TokenIds] | None = None
    suppress_tokens: list[TokenId] | None = None
    begin_suppress_tokens: list[TokenId] | None = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | TokenIds | None = None
    renormalize_logits: bool = False
    logits_processor: Any = None

    bos_token_id: TokenId | None = None
    eos_token_id: TokenId | list[TokenId] | None = None
    pad_token_id: int | None = None  # some checkpoints say -1
    decoder_start_token_id: TokenId | None = None

    template: str | None = None
    chat: bool = False  # a text is one message from the user
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    continue_final_message: bool | Phrase = False  # or the key to continue, in place of "content"
    sanitize_control_tokens: bool | None = None  # None: as the checkpoint's tokenizer says
    add_special_tokens: bool = True
    skip_special_tokens: bool | None = None  # None: skip only the structural ones
    truncate: bool = False
    max_input_tokens: Length | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    target_prefix: str | list[TokenId] | None = None

    def __post_init__(self) -> None:
        if not math.isfinite(self.temperature + self.repetition_penalty):
            raise OptionError("temperature and repetition_penalty must be finite.")
        if self.do_sample and self.temperature == 0:
            raise OptionError(
                "Sampling needs a temperature above 0. For none, use do_sample=False."
            )
        if self.num_return_sequences > self.num_beams and not (
            self.do_sample and self.num_beams == 1
        ):
            raise OptionError(
                f"num_return_sequences={self.num_return_sequences} needs at least as many "
                "num_beams, or do_sample=True with one beam."
            )
        if self.template is not None and self.template.count("{}") != 1:
            raise OptionError("template needs exactly one {} to mark where the input goes.")
        if not all(callable(processor) for processor in self.processors):
            raise OptionError("logits_processor takes callables of (input_ids, scores).")

    @property
    def width(self) -> int:
        """How many sequences are decoded side by side."""
        return max(self.num_beams, self.num_return_sequences)

    @property
    def processors(self) -> list[Any]:
        return as_list(self.logits_processor)


OPTION_NAMES = Options.__struct_fields__
SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p")

# transformers' options that would change the answer and that Tercet lacks, with their "off" value.
UNSUPPORTED: dict[str, Any] = {
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "top_h": None,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1.0,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
    "penalty_alpha": 0.0,
    "dola_layers": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "constraints": None,
    "force_words_ids": None,
}

_UNSUPPORTED_SAMPLERS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")

# In transformers, a caller's processor replaces the built-in one of the same class.
_REPLACED_BY = {
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


def resolve(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """The caller's options over the checkpoint's. `None` switches an option off."""
    merged = {**defaults, **given}
    # A KV cache changes the speed and never the answer, so Tercet always uses one.
    if not isinstance(merged.pop("use_cache", None), bool | None):
        raise OptionError("Bad value for use_cache: Expected `bool`.")
    for name, value in merged.items():
        if name in UNSUPPORTED:
            if value in (None, UNSUPPORTED[name]):
                continue
            if name in given:
                raise OptionError(f"Tercet does not support the option {name}.")
            if _takes_effect(name, merged):
                raise OptionError(
                    f"Tercet does not support the option {name}, which is {value!r} by default "
                    f"here. {name}=None switches it off."
                )
        elif name not in OPTION_NAMES:
            raise OptionError(f"Unknown option {name!r}.{suggestion(name, OPTION_NAMES)}")
    if any(map(callable, as_list(merged.get("tools")))):
        raise OptionError(
            "tools takes JSON schemas. transformers.utils.get_json_schema makes one of a function."
        )
    if merged.get("top_k", 0) is None:
        merged["top_k"] = 0
    for processor in as_list(merged.get("logits_processor")):
        merged.pop(_REPLACED_BY.get(type(processor).__name__, ""), None)
    return checked(merged, Options)


def checked[Struct](settings: Mapping[str, Any], kind: type[Struct]) -> Struct:
    """A setting that is None takes the struct's default."""
    try:
        plain = {name: unwrap(value) for name, value in settings.items() if value is not None}
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, OptionError):
            raise error.__cause__ from None
        problem, _, place = brief(error).partition(" - at `$.")
        raise OptionError(f"Bad value for {place.rstrip('`')}: {problem}.") from None


def _takes_effect(name: str, settings: Mapping[str, Any]) -> bool:
    """transformers reads some of its options only in one decoding mode."""
    samples, has_beams = bool(settings.get("do_sample")), settings.get("num_beams") not in (None, 1)
    if name in _UNSUPPORTED_SAMPLERS:
        return samples
    if name == "penalty_alpha":
        return not samples and not has_beams
    if name == "diversity_penalty":
        return has_beams and settings.get("num_beam_groups") not in (None, 1)
    return has_beams or name != "num_beam_groups"


def scoring_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Scores are the model's own, so only the options that shape its input apply."""
    for name in OPTION_NAMES[: OPTION_NAMES.index("bos_token_id")]:
        if name in given:
            raise OptionError(f"score gives unfiltered log-probabilities, and takes no {name}.")
    off = ("max_length", "num_beams", "num_return_sequences", "do_sample", "repetition_penalty")
    return {**dict.fromkeys(UNSUPPORTED), **given, **dict.fromkeys(off)}


def generation_settings(config: Any) -> dict[str, Any]:
    """The settings that decide the answer, from a `GenerationConfig` or a mapping like one."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise OptionError(
            f"generation_config takes a GenerationConfig or a dict, not {type(config).__name__}."
        )
    # `seed`, `template` and their like are not transformers' options, whatever a file says.
    theirs = OPTION_NAMES[: OPTION_NAMES.index("template")]
    wanted = {*theirs, *UNSUPPORTED} - {"seed", "logits_processor"}
    return {name: value for name, value in config.items() if name in wanted and value is not None}


def checkpoint_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """An unsupported default with no effect is kept, since a call's options may give it one."""
    defaults = generation_settings(config)
    resolve(defaults, {})
    return {name: value for name, value in defaults.items() if value != UNSUPPORTED.get(name)}


def as_list(value: Any) -> list[Any]:
    """An option that takes none, one or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def unwrap(value: Any) -> Any:
    """A NumPy or torch value as plain Python."""
    return value.tolist() if hasattr(value, "tolist") else value
