"""From what a caller passes to a checked request."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from runtime import limits
from runtime.bundle import Frame, Network
from runtime.decoding.options import SAMPLING_ONLY, Options, as_list, resolve, scoring_options
from runtime.errors import InputError, OptionError
from runtime.inputs import is_chat, is_token_ids, options_per_input, token_ids, unpadded, warn
from runtime.request import Request
from runtime.text import languages
from runtime.text.tokenizer import Tokenizer

_PRODUCED_IDS = ("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id")
# A checkpoint's own may lie outside the vocabulary, and then simply never come up.
_WATCHED_IDS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "eos_token_id")


class Reader(Protocol):
    tokenizer: Tokenizer

    def options(self, given: Mapping[str, Any]) -> Options:
        """A call's options over the checkpoint's, checked."""

    def requests(self, items: Sequence[Any], given: Mapping[str, Any]) -> list[Request]: ...

    def scoring_requests(
        self, items: Sequence[Any], targets: Sequence[Any], given: Mapping[str, Any]
    ) -> list[tuple[Request, list[int]]]:
        """Each input's request, and the ids of its target."""


class BundleReader:
    def __init__(self, network: Network, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.defaults = defaults
        self._languages = tokenizer.spec.languages

    def requests(self, items: Sequence[Any], given: Mapping[str, Any]) -> list[Request]:
        own_options = options_per_input(given, len(items))
        dealt = {"attention_mask", *(own_options[0] if items else ())}
        common = {name: value for name, value in given.items() if name not in dealt}
        shared = None if len(dealt) > 1 else self.options(common)
        requests = []
        for index, (item, own) in enumerate(zip(items, own_options, strict=True)):
            mask = own.pop("attention_mask", None)
            try:
                requests.append(self._request(item, mask, shared or self.options(common | own)))
            except InputError as error:
                if len(items) == 1:
                    raise
                raise InputError(f"Input {index}: {error}") from None
        return requests

    def scoring_requests(
        self, items: Sequence[Any], targets: Sequence[Any], given: Mapping[str, Any]
    ) -> list[tuple[Request, list[int]]]:
        requests = self.requests(items, scoring_options(given))
        pairs = zip(requests, targets, strict=True)
        return [(request, self.target(request, target)) for request, target in pairs]

    def target(self, request: Request, item: Any) -> list[int]:
        options, spec = request.options, self.tokenizer.spec
        if isinstance(item, str):
            _check_characters(item)
            ids = self.tokenizer.encode(item, as_target=True)
            if self.network.has_encoder and options.add_special_tokens:
                frame = languages.in_language(
                    spec.target_frame, spec.languages, options.target_lang
                )
                ids = [*frame.before, *ids, *frame.after]
        else:
            ids = token_ids(item)
        self._check_ids(ids, self.network.vocab_size, "The target")
        room = limits.MAX_NEW_TOKENS
        if self.network.target_positions:
            room = min(room, self.network.target_positions + 1 - len(request.prompt))
        if len(ids) > room:
            raise InputError(f"The target has {len(ids):,} tokens, and at most {room:,} fit.")
        return ids

    def options(self, given: Mapping[str, Any]) -> Options:
        options = languages.aim(self._languages, resolve(self.defaults, given), given)
        if options.chat and self.tokenizer.spec.chat_template is None:
            raise OptionError("This model has no chat template. Pass the prompt as plain text.")
        idle = [name for name in SAMPLING_ONLY if given.get(name) and not options.do_sample]
        if idle:
            warn(f"{' and '.join(idle)} will have no effect without do_sample=True.")
        for name in (*_PRODUCED_IDS, *(name for name in _WATCHED_IDS if name in given)):
            entries = as_list(getattr(options, name))
            if any(max(as_list(entry)) >= self.network.vocab_size for entry in entries):
                raise OptionError(f"{name} is outside the vocabulary of {self.network.vocab_size}.")
        return options

    def _request(self, item: Any, mask: Any, options: Options) -> Request:
        ids, truncated = self._input_ids(item, mask, options)
        if self.network.has_encoder:
            start = options.decoder_start_token_id
            start = options.bos_token_id if start is None else start
            if start is None:
                raise OptionError("The checkpoint has no start token. Pass decoder_start_token_id.")
            self._check_ids([start], self.network.vocab_size, "The start token")
            source, prompt = ids, [start]
        else:
            source, prompt = [], ids or as_list(options.bos_token_id)
        read = source if self.network.has_encoder else prompt
        if not read:
            raise InputError("The input has no tokens, and the model needs at least one.")
        self._check_ids(
            read, self.network.source_vocab_size or self.network.vocab_size, "The input"
        )
        output_start = len(prompt)
        prompt = prompt + self._prefix(options)
        max_length, chosen = self._max_length(len(prompt), options)
        continues = not self.network.has_encoder and not (options.chat or is_chat(item))
        return Request(
            source, prompt, output_start, max_length, options, truncated, chosen, continues
        )

    def _input_ids(self, item: Any, mask: Any, options: Options) -> tuple[list[int], bool]:
        spec, frame, cut = self.tokenizer.spec, Frame(), False
        chat = options.chat or is_chat(item)
        if not is_token_ids(item):
            if mask is not None:
                raise InputError("attention_mask goes with token ids, not with text.")
            if options.template is not None:
                if is_chat(item):
                    raise InputError("template wraps text; chat messages have the model's own.")
                item = options.template.replace("{}", item)
            if chat:
                from runtime.text.chat import render_chat  # Jinja is slow to import

                item = render_chat(
                    spec, item if is_chat(item) else [{"role": "user", "content": item}]
                )
            if options.truncate and len(item) > limits.MAX_INPUT_CHARACTERS:
                item, cut = self._cut(item, limits.MAX_INPUT_CHARACTERS), True
            _check_characters(item)
            ids = self.tokenizer.encode(item)
            if options.add_special_tokens and not chat:
                frame = languages.in_language(
                    spec.source_frame, spec.languages, options.source_lang
                )
                if spec.kind == "bytes" and ids[-1:] == frame.after:  # ByT5 never ends twice
                    ids = ids[:-1]
            ids = self._tagged(ids, options, required=True)
        else:
            ends = as_list(options.eos_token_id)
            ids = unpadded(token_ids(item), mask, options.pad_token_id, ends)
            ids = self._tagged(ids, options, required=False)
        limit, framing = self._input_limit(options), len(frame.before) + len(frame.after)
        if len(ids) + framing > limit:
            if not options.truncate or limit <= framing:
                raise InputError(
                    f"The input has {len(ids) + framing:,} tokens, over the limit of {limit:,} "
                    "(max_input_tokens). Shorten it, or pass truncate=True."
                )
            ids, cut = self._cut(ids, limit - framing), True
        return [*frame.before, *ids, *frame.after], cut

    def _tagged(self, ids: list[int], options: Options, required: bool) -> list[int]:
        """Marian's target language is a tag before the source."""
        known = self._languages
        if known is None or known.target_goes != "source_tag":
            return ids
        has_tag = bool(ids) and ids[0] in known.ids.values()
        if options.target_lang is not None:
            return [languages.language_id(known, options.target_lang), *ids[has_tag:]]
        if required and not has_tag and len(known.ids) > 1:
            raise languages.needs_target(known)
        return ids

    def _cut(self, sequence: Any, size: int) -> Any:
        return sequence[-size:] if self.tokenizer.spec.truncate_left else sequence[:size]

    def _input_limit(self, options: Options) -> int:
        network = self.network
        table = network.source_positions if network.has_encoder else network.target_positions
        most = table or limits.MAX_SOURCE_TOKENS
        if (options.max_input_tokens or 0) > most:
            raise OptionError(f"max_input_tokens can be at most {most:,} for this model.")
        return options.max_input_tokens or table or limits.DEFAULT_INPUT_TOKENS

    def _prefix(self, options: Options) -> list[int]:
        prefix = options.target_prefix
        if isinstance(prefix, str):
            _check_characters(prefix)
            prefix = self.tokenizer.encode(prefix, as_target=True)
        if not prefix:
            return []
        self._check_ids(prefix, self.network.vocab_size, "target_prefix")
        forced = as_list(options.forced_bos_token_id) if self.network.has_encoder else []
        return prefix if prefix[:1] == forced else forced + prefix

    def _max_length(self, start: int, options: Options) -> tuple[int, bool]:
        """The length at which decoding ends, and whether anyone asked for that length."""
        wanted = options.max_length
        if options.max_new_tokens is not None:
            wanted = start + options.max_new_tokens
        elif wanted is not None and wanted <= start:
            raise InputError(
                f"max_length={wanted} leaves no room after the {start} tokens that the decoder "
                "starts from. Raise it, or pass max_new_tokens."
            )
        # The last token is never read, so it needs no position.
        table = self.network.target_positions
        most = min(start + limits.MAX_NEW_TOKENS, table + 1 if table else 1 << 62)
        if most <= start:
            raise InputError(f"The prompt and target_prefix exceed the {table:,} positions.")
        if wanted is None:
            least = max(options.min_length, start + (options.min_new_tokens or 0))
            return min(least + limits.DEFAULT_NEW_TOKENS, most), False
        return min(wanted, most), wanted <= most

    def _check_ids(self, ids: Sequence[int], size: int, what: str) -> None:
        if ids and not (min(ids) >= 0 and max(ids) < size):
            token = next(token for token in ids if not 0 <= token < size)
            piece = self.tokenizer.codec.piece(token) if 0 <= token < 1 << 31 else None
            cause = f" The tokenizer has {piece!r}, but the embeddings were not resized for it."
            raise InputError(
                f"{what} has token id {token}, outside the model's {size:,} tokens."
                + (cause if piece else "")
            )


def _check_characters(text: str) -> None:
    if len(text) > limits.MAX_INPUT_CHARACTERS:
        raise InputError(
            f"The text has {len(text):,} characters, over the limit of "
            f"{limits.MAX_INPUT_CHARACTERS:,}. Shorten it, or pass truncate=True."
        )
