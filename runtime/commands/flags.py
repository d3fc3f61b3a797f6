"""The flags that commands share: one for each decoding option, and those for input files."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
import typer

from runtime.core.errors import OptionError
from runtime.jobs.formats import FileFormat
from runtime.tasks.transcription.options import DECODING_OPTIONS


def option(summary: str, *names: str) -> Any:
    return typer.Option(*names, help=summary, show_default=False)


Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, option("Default: the usable cores.")]

# How to read a file of inputs.
InputFormat = Annotated[FileFormat | None, typer.Option(help="Default: by the file's ending.")]
Field = Annotated[str | None, typer.Option(help="The column or key to read. Default: text.")]
Encoding = Annotated[str, typer.Option(help="The input file's encoding.")]

Flags = dict[str, tuple[Any, str]]  # for each option, its type and its help

_JSON = "JSON"

TEXT_FLAGS: Flags = {
    "max_new_tokens": (int, "Stop after this many new tokens."),
    "max_length": (int, "The same, counting the prompt or start token."),
    "min_new_tokens": (int, "Do not end before this many new tokens."),
    "min_length": (int, "The same, counting the prompt or start token."),
    "stop_strings": (list[str], "Stop once this text appears. Repeatable."),
    "num_beams": (int, "Beam search with this many beams."),
    "num_return_sequences": (int, "Outputs for each input."),
    "length_penalty": (float, "Beam scores are divided by length to this power."),
    "early_stopping": (_JSON, "true, false or never."),
    "do_sample": (bool, "Sample instead of taking the best token."),
    "temperature": (float, "Divide the logits by this before sampling."),
    "top_k": (int, "Sample among this many tokens; 0 for all."),
    "top_p": (float, "Sample among the tokens that hold this much probability."),
    "min_p": (float, "Drop tokens below this share of the best one's probability."),
    "seed": (int, "Make sampling repeatable."),
    "repetition_penalty": (float, "Above 1, discourage tokens that were already seen."),
    "no_repeat_ngram_size": (int, "Never repeat an n-gram of this size."),
    "encoder_no_repeat_ngram_size": (int, "Never copy an n-gram of this size from the input."),
    "bad_words_ids": (_JSON, "Banned id sequences, such as [[5],[6,7]]."),
    "suppress_tokens": (_JSON, "Banned ids, such as [5,6]."),
    "begin_suppress_tokens": (_JSON, "Ids banned as the first token."),
    "forced_bos_token_id": (_JSON, "The first token; null for none."),
    "forced_eos_token_id": (_JSON, "The last token at the length limit; null for none."),
    "renormalize_logits": (bool, "Normalise scores again after filtering."),
    "bos_token_id": (int, "The beginning-of-text id."),
    "eos_token_id": (_JSON, "The end id, or a list of them."),
    "pad_token_id": (int, "The padding id."),
    "decoder_start_token_id": (int, "The id that the decoder starts from."),
    "template": (str, "Wrap each input, such as 'summarize: {}'."),
    "chat": (bool, "Send each text as a user's chat message."),
    "chat_template_kwargs": (_JSON, 'Template variables, such as {"enable_thinking":false}.'),
    "tools": (_JSON, "A list of the tools that a chat may call, as JSON schemas."),
    "continue_final_message": (bool, "Go on with a chat's last message instead of answering it."),
    "sanitize_control_tokens": (bool, "Read control tokens in chat messages as plain text."),
    "skip_special_tokens": (
        bool,
        "Leave out all special tokens, or none. Default: only start, end and the like.",
    ),
    "add_special_tokens": (bool, "Add the tokenizer's start and end tokens."),
    "truncate": (bool, "Cut over-long inputs instead of refusing them."),
    "max_input_tokens": (int, "The longest input."),
    "source_lang": (str, "The input's language, for multilingual models."),
    "target_lang": (str, "The output's language, for multilingual models."),
    "target_prefix": (str, "Text that the output must begin with."),
}
SPEECH_FLAGS: Flags = {
    "language": (str, "Such as de or German. Default: the checkpoint's, or else detected."),
    "task": (str, "transcribe, or translate for English text."),
    "prompt": (str, "Text that the speech follows on from, to suggest names and a style."),
    "word_timestamps": (bool, "Time each word, for JSON output."),
    "return_timestamps": (bool, "Switch it off for a model that was fine-tuned without them."),
    "condition_on_prev_tokens": (bool, "Show each window the text before it."),
    "batched": (bool, "Cut a long recording at pauses, and decode its parts together."),
    "batch_size": (int, "Windows of audio that are decoded together."),
    "temperature": (_JSON, "One, or those to try in turn, such as [0,0.4,0.8]."),
    "compression_ratio_threshold": (_JSON, "Retry an output that is more repetitive; or null."),
    "logprob_threshold": (_JSON, "Retry an output that is less likely; or null."),
    "no_speech_threshold": (
        _JSON,
        "Drop an unlikely output above this chance of silence; or null.",
    ),
} | {name: TEXT_FLAGS[name] for name in DECODING_OPTIONS if name in TEXT_FLAGS}

Command = Callable[..., None]


def decoding_flags(known: Flags) -> Callable[[Command], Command]:
    """Show Typer a command's `**flags` as one parameter for each option."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        own += [_parameter(name, *flag) for name, flag in known.items()]
        command.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        return command

    return decorate


def options_from(flags: Mapping[str, Any], known: Flags) -> dict[str, Any]:
    """The options that the user gave."""
    given = {name: as_utf8(value) for name, value in flags.items() if value is not None}
    return {
        name: _parse(name, value, known[name][1]) if known[name][0] is _JSON else value
        for name, value in given.items()
    }


def as_utf8(argument: Any) -> Any:
    """Python decodes arguments by the locale, which may be ASCII."""
    if isinstance(argument, list):
        return list(map(as_utf8, argument))
    if isinstance(argument, str):
        return os.fsencode(argument).decode(errors="surrogateescape")
    return argument


def _parameter(name: str, kind: Any, summary: str) -> inspect.Parameter:
    is_json = kind is _JSON
    flag = typer.Option(help=summary, metavar=_JSON if is_json else None, show_default=False)
    annotation = Annotated[(str if is_json else kind) | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse(name: str, text: str, summary: str) -> Any:
    if name == "early_stopping" and text.lower() == "never":
        return "never"
    try:
        spelled = text.lower() if text.isalpha() else text  # Python's True and False will do
        return msgspec.json.decode(spelled.encode(errors="replace"))
    except msgspec.DecodeError:
        raise OptionError(f"--{name.replace('_', '-')}: {summary} Got {text!r}.") from None
