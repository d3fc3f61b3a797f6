"""One input as the token ids that the model reads, truncated if the caller allows it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime.core import limits
from runtime.core.errors import InputError
from runtime.core.options import Options, as_list
from runtime.inputs.forms import check_characters, is_chat, is_token_ids, token_ids, unpadded
from runtime.text import languages
from runtime.text.spec import SpecialTemplate
from runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from runtime.inputs.chat import ChatPrompt

KEPT = (
    "truncation keeps the template, a chat's system messages and newest turn, and the room to "
    "answer. Shorten those, or lower max_new_tokens."
)

_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
_INSTRUCTION_ROLES = ("system", "developer")


class Prompt(NamedTuple):
    before: list[int]  # special tokens, which truncation keeps
    body: list[int]
    after: list[int]
    unknown: list[str]  # the text of each token that the vocabulary cannot spell
    truncated: bool = False

    @property
    def ids(self) -> list[int]:
        return [*self.before, *self.body, *self.after]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.body) + len(self.after)


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, options: Options, limit: int | None = None) -> None:
        """A text that is far over `limit` tokens is refused before it is tokenized whole."""
        self._limit = limit
        self._tokenizer = tokenizer
        self._options = options

    def build(self, item: Any, mask: Any, fit: int | None) -> Prompt:
        """With `fit`, cut to that many tokens; if no cut is enough, as short as it can be made."""
        options = self._options
        if is_token_ids(item):
            return self._cut_tokens(self._from_ids(item, mask), fit)
        if mask is not None:
            raise InputError("attention_mask goes with token ids, not with text.")
        if is_chat(item):
            if options.template is not None:
                raise InputError("template wraps text; chat messages have the model's own.")
            return self._from_chat(item) if fit is None else self._drop_turns(item, fit)
        if not options.chat and (given := [x for x in _CHAT_OPTIONS if getattr(options, x)]):
            raise InputError(f"{given[0]} goes with chat messages, or with chat=True.")
        return self._from_text(item) if fit is None else self._cut_text(item, fit)

    @cached_property
    def _chat(self) -> "ChatPrompt":
        from runtime.inputs.chat import ChatPrompt  # Jinja is slow to import

        return ChatPrompt(self._tokenizer, self._options)

    def _from_ids(self, item: Any, mask: Any) -> Prompt:
        options, specials = self._options, self._specials
        ids = unpadded(token_ids(item), mask, options.pad_token_id, as_list(options.eos_token_id))
        start = len(specials.before) if ids[: len(specials.before)] == specials.before else 0
        has_end = specials.after and ids[start:][-len(specials.after) :] == specials.after
        end = len(ids) - (len(specials.after) if has_end else 0)
        return self._tagged(Prompt(ids[:start], ids[start:end], ids[end:], []), required=False)

    def _from_text(self, text: str) -> Prompt:
        options, tokenizer = self._options, self._tokenizer
        text = text if options.template is None else options.template.replace("{}", text)
        if options.chat:
            return self._from_chat([{"role": "user", "content": text}])
        self._check_size(text)
        ids = tokenizer.encode(text)
        unknown = tokenizer.codec.unknown(text, ids, as_target=False)
        specials = self._specials if options.add_special_tokens else SpecialTemplate()
        if tokenizer.spec.kind == "bytes" and ids[-1:] == specials.after:  # ByT5 never ends twice
            ids = ids[:-1]
        return self._tagged(Prompt(specials.before, ids, specials.after, unknown), required=True)

    def _from_chat(self, messages: Sequence[Any]) -> Prompt:
        return self._from_rendered(self._chat.render(messages))

    def _from_rendered(self, text: str) -> Prompt:
        self._check_size(text)
        ids, unknown = self._chat.encode(text)
        return self._tagged(Prompt([], ids, [], unknown), required=True)

    def _check_size(self, text: str) -> None:
        check_characters(text)
        if not self._options.truncate and self._is_far_too_long(text):
            raise InputError(
                f"The input is far over the limit of {self._limit:,} tokens (max_input_tokens). "
                "Shorten it, or pass truncate=True."
            )

    def _is_far_too_long(self, text: str) -> bool:
        return bool(self._limit and self._tokenizer.characters_past(text, self._limit))

    @property
    def _specials(self) -> SpecialTemplate:
        spec = self._tokenizer.spec
        return languages.in_language(
            spec.source_template, spec.languages, self._options.source_lang
        )

    def _tagged(self, prompt: Prompt, required: bool) -> Prompt:
        """Marian's target language is a tag before the source."""
        known, code = self._tokenizer.spec.languages, self._options.target_lang
        if known is None or known.target_goes != "source_tag":
            return prompt
        tag = [token for token in prompt.body[:1] if token in known.ids.values()]
        body = prompt.body[len(tag) :]
        if code:
            tag = [languages.language_id(known, code)]
        elif required and not tag and code != languages.UNTAGGED and len(known.ids) > 1:
            raise languages.needs_target(known, ", or target_lang=None to add no tag")
        return prompt._replace(before=[*prompt.before, *tag], body=body)

    def _cut_text(self, text: str, fit: int) -> Prompt:
        """Cut the caller's text, and nothing of the templates around it."""
        options = self._options
        head, _, tail = (options.template or "{}").partition("{}")
        from_end = self._tokenizer.spec.truncate_left
        # Twice what fits, so that cutting the rest off changes none of the tokens that stay.
        enough = self._tokenizer.characters_past(text, 2 * fit, from_end) or len(text)
        if not options.chat and not (head if from_end else tail):
            # The text is at the end that is cut, so cutting tokens gives transformers' ids.
            readable = self._cut(text, min(enough, limits.MAX_INPUT_CHARACTERS - len(head + tail)))
            prompt = self._from_text(readable)._replace(truncated=readable != text)
            return self._cut_tokens(prompt, fit) if self._from_text("").size < fit else prompt

        def kept(characters: int) -> Prompt:
            prompt = self._from_text(self._cut(text, characters))
            return prompt._replace(truncated=characters < len(text))

        most = min(enough, limits.MAX_INPUT_CHARACTERS // 2)  # the rest is for the templates
        return kept(_largest(lambda count: kept(count).size <= fit, most, fit) or most)

    def _cut_tokens(self, prompt: Prompt, fit: int | None) -> Prompt:
        if fit is None or not 0 < prompt.size - fit < len(prompt.body):
            return prompt
        body = self._cut(prompt.body, len(prompt.body) - (prompt.size - fit))
        unknown_id = self._tokenizer.structural.unknown_id
        cut_off = sum(x == unknown_id for x in prompt.body) - sum(x == unknown_id for x in body)
        unknown = self._cut(prompt.unknown, max(0, len(prompt.unknown) - cut_off))
        return Prompt(prompt.before, body, prompt.after, unknown, truncated=True)

    def _drop_turns(self, messages: Sequence[Any], fit: int) -> Prompt:
        """Drop the oldest turns whole. A turn runs from one message of the user's to the next."""
        roles = [x.get("role") if hasattr(x, "get") else getattr(x, "role", None) for x in messages]
        turns = [index for index, role in enumerate(roles) if role == "user"]
        starts = [*reversed(turns[1:]), 0]  # by how many earlier turns are kept

        def kept(earlier: int) -> list[Any]:
            start = starts[earlier]
            return [
                x for i, x in enumerate(messages) if i >= start or roles[i] in _INSTRUCTION_ROLES
            ]

        def fits(earlier: int) -> bool:
            text = self._chat.render(kept(earlier))
            if len(text) > limits.MAX_INPUT_CHARACTERS or self._tokenizer.characters_past(
                text, fit
            ):
                return False
            return len(self._chat.encode(text)[0]) <= fit

        chosen = kept(_largest(fits, len(starts) - 1, guess=8))
        text = self._chat.render(chosen)
        if self._is_far_too_long(text):
            raise InputError(f"The chat cannot be cut to the {fit:,} tokens that fit: {KEPT}")
        return self._from_rendered(text)._replace(truncated=len(chosen) < len(messages))

    def _cut[Cuttable: (str, list[int], list[str])](
        self, sequence: Cuttable, size: int
    ) -> Cuttable:
        if self._tokenizer.spec.truncate_left:
            return sequence[max(0, len(sequence) - size) :]
        return sequence[:size]


def _largest(fits: Callable[[int], bool], most: int, guess: int) -> int:
    """The largest count up to `most` that fits, or 0. It tries none far above the answer."""
    low, high = 0, min(max(guess, 1), most)
    while high and fits(high):
        if high == most:
            return most
        low, high = high, min(2 * high, most)
    return low + bisect_left(range(low + 1, high), True, key=lambda count: not fits(count))
