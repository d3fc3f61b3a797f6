"""The input processor: from what a caller passes to a checked request."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import Network
from runtime.core import limits
from runtime.core.errors import InputError, OptionError, warn
from runtime.core.options import (
    SAMPLING_ONLY,
    Options,
    as_list,
    generation_settings,
    resolve,
    scoring_options,
)
from runtime.core.request import Request
from runtime.inputs.forms import (
    check_characters,
    is_chat,
    naming_input,
    options_per_input,
    token_ids,
)
from runtime.inputs.prompts import KEPT, Prompt, PromptBuilder
from runtime.inputs.speech import SpeechInputs
from runtime.text import languages
from runtime.text.tokenizer import Tokenizer

_PRODUCED_IDS = ("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id")
# A checkpoint's own may lie outside the vocabulary, and then simply never come up.
_WATCHED_IDS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "eos_token_id")


class InputProcessor(Protocol):
    tokenizer: Tokenizer
    speech: SpeechInputs | None  # if the model reads audio

    def options(self, given: Mapping[str, Any]) -> Options:
        """A call's options over the checkpoint's, checked."""

    def requests(self, items: Sequence[Any], given: Mapping[str, Any]) -> list[Request]: ...

    def scoring_requests(
        self, items: Sequence[Any], targets: Sequence[Any], given: Mapping[str, Any]
    ) -> list[Request]:
        """Each input's request, with its target."""


class BundleProcessor:
    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        speech: SpeechInputs | None = None,
    ) -> None:
        self.speech = speech
        self.network = network
        self.tokenizer = tokenizer
        self.defaults = defaults
        self._languages = tokenizer.spec.languages

    @classmethod
    def of(cls, bundle: Bundle) -> "BundleProcessor":
        manifest = bundle.manifest
        tokenizer = Tokenizer(manifest.tokenizer, bundle.file)
        return cls(manifest.network, tokenizer, manifest.generation, SpeechInputs.of(bundle))

    def requests(
        self, items: Sequence[Any], given: Mapping[str, Any], targets: Sequence[Any] | None = None
    ) -> list[Request]:
        """Truncation leaves room for each input's target, if `targets` are to be scored."""
        if self.speech is not None:
            raise OptionError("This model reads audio. Call transcribe, or `tercet transcribe`.")
        own_options = options_per_input(given, len(items))
        dealt = {"attention_mask", *(own_options[0] if items else ())}
        common = {name: value for name, value in given.items() if name not in dealt}
        shared = None if len(dealt) > 1 else self.options(common)
        requests = []
        for index, (item, own) in enumerate(zip(items, own_options, strict=True)):
            mask = own.pop("attention_mask", None)
            options = shared or self.options(common | own)
            with naming_input(index, len(items)):
                if options.chat or is_chat(item):
                    options = options if "eos_token_id" in given else self._ending_turns(options)
                if targets is not None and options.truncate and not self.network.has_encoder:
                    room = len(self._target_ids(targets[index])[0])
                    options = msgspec.structs.replace(options, max_new_tokens=max(room, 1))
                requests.append(self._request(item, mask, options))
        return requests

    def scoring_requests(
        self, items: Sequence[Any], targets: Sequence[Any], given: Mapping[str, Any]
    ) -> list[Request]:
        requests = self.requests(items, scoring_options(given), targets)
        for request, target in zip(requests, targets, strict=True):
            request.target = self.target(request, target)
        return requests

    def target(self, request: Request, item: Any) -> list[int]:
        options, spec = request.options, self.tokenizer.spec
        ids, unknown = self._target_ids(item)
        self._count_unknown(request, unknown)
        if isinstance(item, str) and self.network.has_encoder and options.add_special_tokens:
            specials = languages.in_language(
                spec.target_template, spec.languages, options.target_lang
            )
            ids = [*specials.before, *ids, *specials.after]
        self._check_ids(ids, self.network.vocab_size, "The target")
        room = limits.MAX_NEW_TOKENS
        if self.network.target_positions:
            room = min(room, self.network.target_positions + 1 - len(request.prompt))
        if len(ids) > room:
            raise InputError(f"The target has {len(ids):,} tokens, and at most {room:,} fit.")
        return ids

    def options(self, given: Mapping[str, Any]) -> Options:
        given = dict(given)
        config = given.pop("generation_config", None)
        configured = {} if config is None else generation_settings(config)
        options = resolve({**self.defaults, **configured}, given)
        options = languages.aim(self._languages, options, configured | given)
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

    def _ending_turns(self, options: Options) -> Options:
        """A chat also ends where its tokenizer ends a turn, which its configs often leave out."""
        ends = as_list(options.eos_token_id)
        more = [x for x in self.tokenizer.structural.turn_ends if x < self.network.vocab_size]
        return msgspec.structs.replace(options, eos_token_id=list(dict.fromkeys(ends + more)))

    def _request(self, item: Any, mask: Any, options: Options) -> Request:
        prefix, unknown = self._prefix(options)
        built = self._input(item, mask, options, len(prefix))
        ids = built.ids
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
        prompt = prompt + prefix
        max_length, chosen = self._max_length(len(prompt), options)
        begins_turn = (options.chat or is_chat(item)) and not options.continue_final_message
        continues = not self.network.has_encoder and not begins_turn
        request = Request(
            source, prompt, output_start, max_length, options, built.truncated, chosen, continues
        )
        self._count_unknown(request, built.unknown + unknown)
        return request

    def _input(self, item: Any, mask: Any, options: Options, prefix_size: int) -> Prompt:
        limit = self._input_limit(options)
        builder = PromptBuilder(self.tokenizer, options, limit)
        if not options.truncate:
            prompt = builder.build(item, mask, fit=None)
            if prompt.size > limit:
                raise InputError(
                    f"The input has {prompt.size:,} tokens, over the limit of {limit:,} "
                    "(max_input_tokens). Shorten it, or pass truncate=True."
                )
            return prompt
        fit, is_firm = self._size_leaving_room(options, prefix_size)
        prompt = builder.build(item, mask, min(fit, limit))
        most = min(fit, limit) if is_firm else limit
        if prompt.size > most:
            raise InputError(
                f"The input has {prompt.size:,} tokens and cannot be cut to the {max(most, 0):,} "
                f"that fit: {KEPT}"
            )
        return prompt

    def _size_leaving_room(self, options: Options, prefix_size: int) -> tuple[int, bool]:
        """The longest input that leaves room to answer, and whether anyone asked for that room."""
        table = self.network.target_positions
        if self.network.has_encoder or table is None:
            return self._input_limit(options), False
        total = table + 1  # the last token is never read, so it needs no position
        if options.max_new_tokens is None:
            total = min(total, options.max_length or total)
        total -= prefix_size
        if options.max_new_tokens is not None and options.max_new_tokens < total:
            return total - options.max_new_tokens, True
        usual = min(limits.DEFAULT_NEW_TOKENS, total // 4)
        return total - max(usual, options.min_new_tokens or 1), False

    def _count_unknown(self, request: Request, unknown: list[str]) -> None:
        if unknown:
            characters = request.unknown_characters + self.tokenizer.unknown_characters(unknown)
            request.unknown_characters = "".join(dict.fromkeys(characters))
            request.unknown_tokens += len(unknown)

    def _target_ids(self, item: Any) -> tuple[list[int], list[str]]:
        """The ids of text that the decoder reads, and the stretches that they fail to spell."""
        if not isinstance(item, str):
            return token_ids(item), []
        check_characters(item)
        most = min(limits.MAX_NEW_TOKENS, self.network.target_positions or limits.MAX_NEW_TOKENS)
        if self.tokenizer.characters_past(item, most, as_target=True):
            raise InputError(
                f"The target or target_prefix is far over the {most:,} tokens that fit."
            )
        ids = self.tokenizer.encode(item, as_target=True)
        return ids, self.tokenizer.codec.unknown(item, ids, as_target=True)

    def _input_limit(self, options: Options) -> int:
        network = self.network
        table = network.source_positions if network.has_encoder else network.target_positions
        most = table or limits.MAX_SOURCE_TOKENS
        if (options.max_input_tokens or 0) > most:
            raise OptionError(f"max_input_tokens can be at most {most:,} for this model.")
        return options.max_input_tokens or table or limits.DEFAULT_INPUT_TOKENS

    def _prefix(self, options: Options) -> tuple[list[int], list[str]]:
        prefix, unknown = self._target_ids(options.target_prefix or [])
        if not prefix:
            return [], unknown
        self._check_ids(prefix, self.network.vocab_size, "target_prefix")
        forced = as_list(options.forced_bos_token_id) if self.network.has_encoder else []
        return prefix if prefix[:1] == forced else forced + prefix, unknown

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
            is_named = self.tokenizer.spec.kind != "none" and 0 <= token < 1 << 31
            piece = self.tokenizer.codec.piece(token) if is_named else None
            cause = f" The tokenizer has {piece!r}, but the embeddings were not resized for it."
            raise InputError(
                f"{what} has token id {token}, outside the model's {size:,} tokens."
                + (cause if piece else "")
            )
