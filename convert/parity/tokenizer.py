"""The bundle's token ids, decoded text and chat prompts against the checkpoint's own tokenizer."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import transformers

from convert.checkpoint.tokenizers.loading import SourceTokenizer
from convert.checkpoint.tokenizers.probes import probe_texts, vocabulary_ids
from convert.parity.conversations import CONVERSATIONS
from convert.parity.report import Check
from runtime.core.errors import InputError, TemplateLimitError
from runtime.core.options import Options
from runtime.inputs.forms import Input, is_chat
from runtime.inputs.prompts import PromptBuilder
from runtime.text.languages import UNTAGGED
from runtime.text.tokenizer import Tokenizer

_ADDED_TOKENS_TRIED = 300


def compare_tokenizer(
    source: SourceTokenizer | None, ours: Tokenizer, samples: Sequence[Input]
) -> Iterator[Check]:
    if ours.spec.kind == "none":
        return
    if source is None:
        failure = "The checkpoint has no tokenizer to compare with. Name it with --tokenizer."
        yield Check("tokenizer", "ids and decoded text", "has no reference", failure)
        return
    theirs = source.tokenizer
    texts = [*(x for x in samples if isinstance(x, str)), *probe_texts(theirs)]
    added = list(theirs.added_tokens_encoder)
    added = added[:: max(1, len(added) // _ADDED_TOKENS_TRIED)]
    marked = [f"{token}the road {token} ends{token}{token}" for token in added]
    differences = [
        *_id_differences(theirs, ours, texts + marked),
        *_file_differences(source, ours, texts),
        *_text_differences(theirs, ours, texts + marked),
    ]
    result = "differs" if differences else f"{len(texts + marked)} texts identical"
    what = f"ids and text, by {source.authority}"
    yield Check("tokenizer", what, result, next(iter(differences), None))
    if theirs.chat_template or ours.spec.chat_template:
        yield _compare_chats(theirs, ours, [x for x in samples if is_chat(x)])


def _our_ids(ours: Tokenizer, item: Any, **options: Any) -> list[int] | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # that the template has no use for tools
            builder = PromptBuilder(ours, Options(target_lang=UNTAGGED, **options))
            return builder.build(item, mask=None, fit=None).ids
    except TemplateLimitError:  # transformers has no such limit, and would never return
        raise
    except InputError:
        return None


def _attempt(function: Any, *arguments: Any, **options: Any) -> Any:
    """None if it refuses its input, as the bundle then must. The libraries share no error type."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments, **options)
    except Exception:
        return None


def _id_differences(theirs: Any, ours: Tokenizer, texts: list[str]) -> Iterator[str]:
    for text in texts:
        want, got = _attempt(theirs.encode, text), _our_ids(ours, text)
        if want != got:
            yield f"The tokenizer gives {text[:60]!r} {_difference(got, want)}."


def _file_differences(source: SourceTokenizer, ours: Tokenizer, texts: list[str]) -> Iterator[str]:
    """Against tokenizer.json in the `tokenizers` library alone, with no transformers between."""
    if (file := source.own_json) is None:
        return
    file.no_padding()
    file.no_truncation()
    in_file = {token.content for token in file.get_added_tokens_decoder().values()}
    in_settings = set(source.tokenizer.added_tokens_encoder) - in_file
    for text in (x for x in texts if not any(token in x for token in in_settings)):
        encoding = _attempt(file.encode, text, add_special_tokens=False)
        want, got = None if encoding is None else encoding.ids, _attempt(ours.encode, text)
        if want != got:
            yield f"The tokenizer gives {text[:60]!r} {_difference(got, want)} of tokenizer.json."
        elif want and file.decode(want, skip_special_tokens=False) != ours.codec.decode(want):
            yield f"The tokenizer decodes {want[:20]} unlike tokenizer.json."


def _text_differences(theirs: Any, ours: Tokenizer, texts: list[str]) -> Iterator[str]:
    rows = [_attempt(ours.encode, text, as_target=True) or [] for text in texts]
    if not getattr(theirs, "separate_vocabs", False):  # Marian's, whose ids these would be
        rows += vocabulary_ids(theirs)
    special = {*ours.special, *theirs.all_special_ids}
    # Whisper's own `decode` also cuts out prompts and timestamps, which `transcribe` does by id.
    is_whisper = isinstance(theirs, transformers.WhisperTokenizer)
    decode = (transformers.TokenizersBackend if is_whisper else type(theirs)).decode
    for ids in rows:
        # With no special token among them, the default must lose nothing either.
        is_plain = special.isdisjoint(ids) and ours.spec.kind != "bytes"
        for skips in (True, False, *[None] * is_plain):
            want = decode(theirs, ids, skip_special_tokens=bool(skips))
            got = ours.decode(ids, options=Options(skip_special_tokens=skips))
            if want != got:
                yield f"The tokenizer decodes {ids[:20]} as {got[:60]!r}, not {want[:60]!r}."


def _compare_chats(theirs: Any, ours: Tokenizer, own: list[Any]) -> Check:
    accepted, failure = 0, None
    chats = [*CONVERSATIONS, *((x, {}) for x in own if _is_in_plain_form(x))]
    for messages, options in chats:
        got, want = _our_ids(ours, messages, **options), _their_chat_ids(theirs, messages, options)
        if got != want:  # a template may read the clock, which may have just moved on
            got = _our_ids(ours, messages, **options)
        accepted += want is not None
        if want != got and failure is None:
            roles = ", ".join(message["role"] for message in messages)
            failure = f"The chat template gives a chat ({roles}) {_difference(got, want)}."
    result = f"{accepted} identical, {len(chats) - accepted} refused by both"
    return Check("tokenizer", "chat prompts", "differs" if failure else result, failure)


def _their_chat_ids(theirs: Any, messages: Any, options: dict[str, Any]) -> list[int] | None:
    options = dict(options)
    options |= options.pop("chat_template_kwargs", {})
    options["add_generation_prompt"] = not options.get("continue_final_message")
    ids: list[int] | None = _attempt(
        theirs.apply_chat_template, messages, return_dict=False, **options
    )
    return ids


def _is_in_plain_form(messages: Any) -> bool:
    """The runtime rewrites OpenAI's other forms for a template, which transformers does not."""
    return all(
        x.keys() == {"role", "content"}
        and isinstance(x["content"], str)
        and x["role"] != "developer"
        for x in messages
    )


def _difference(got: list[int] | None, want: list[int] | None) -> str:
    if got is None or want is None:
        return "an error in place of ids" if got is None else "ids in place of an error"
    pairs = zip(got, want, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    start = max(0, shared - 4)
    return f"the ids {got[start : start + 16]}, not the {want[start : start + 16]}"
