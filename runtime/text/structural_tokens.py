"""The special tokens that only give a text its structure, and are left out of output by default."""

from functools import cached_property

from runtime.core.options import Options, as_list
from runtime.text.codecs.base import Codec
from runtime.text.spec import TokenizerSpec

_END_OF_TEXT = "<|endoftext|>"  # some tokenizers give it no role, or only that of unknown token
_ANSWER = "7291"  # text that no template holds
_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": _ANSWER}


class StructuralTokens:
    def __init__(self, spec: TokenizerSpec, codec: Codec) -> None:
        self._spec = spec
        self._codec = codec
        added = codec.added
        self._roles = {role: added[x] for role, x in spec.special_tokens.items() if x in added}
        self.unknown_id = self._roles.get("unk_token")
        templates = (spec.source_template, spec.target_template)
        self._starts_and_ends = {
            *(token for specials in templates for token in (*specials.before, *specials.after)),
            *map(self._roles.get, ("bos_token", "eos_token")),
            *(spec.languages.ids.values() if spec.languages else ()),
            added.get(_END_OF_TEXT),
        }

    def hides(self, token: int, options: Options) -> bool:
        """Whether a special token is a start, an end, padding, a language or a turn marker."""
        if token in self._starts_and_ends or token in as_list(options.eos_token_id):
            return True
        if token == self.unknown_id:  # which many checkpoints also name as their padding
            return False
        named = (options.bos_token_id, options.decoder_start_token_id, options.pad_token_id)
        return token in (*named, self._roles.get("pad_token")) or token in self._turn_markers

    @cached_property
    def turn_ends(self) -> list[int]:
        """The tokens that end the assistant's turn, by the tokenizer and by its chat template."""
        ends = as_list(self._roles.get("eos_token"))
        after_reply = self._render(_QUESTION, _REPLY).partition(_ANSWER)[2].lstrip()
        ends += [token for x, token in self._special.items() if after_reply.startswith(x)]
        return list(dict.fromkeys(ends))

    @cached_property
    def _turn_markers(self) -> set[int]:
        system = {"role": "system", "content": "Be brief."}
        turns = (_QUESTION, _REPLY, _QUESTION)
        text = self._render(*turns) + self._render(system, *turns)
        # Some templates put an empty <think></think> in each turn. Those are the model's words.
        return {id for x, id in self._special.items() if x in text and "think" not in x.lower()}

    @cached_property
    def _special(self) -> dict[str, int]:
        special = set(self._spec.skipped_ids)
        return {piece: token for piece, token in self._codec.added.items() if token in special}

    def _render(self, *messages: dict[str, str]) -> str:
        """Nothing, if there is no template or it refuses these messages."""
        if self._spec.chat_template is None:
            return ""
        from runtime.text.chat.template import try_render  # Jinja is slow to import

        return try_render(self._spec.chat_template, list(messages), self._spec.special_tokens)
