"""How a bundle's manifest describes its tokenizer."""

from typing import Literal

import msgspec

from runtime.core.limits import TokenId


class SpecialTemplate(msgspec.Struct):
    """The special tokens around a text."""

    before: list[TokenId] = []
    after: list[TokenId] = []


class Languages(msgspec.Struct):
    ids: dict[str, TokenId]
    target_goes: Literal["first_token", "start_token", "source_tag"]
    default_target: str | None = None


class TokenizerSpec(msgspec.Struct):
    kind: Literal["tokenizers", "sentencepiece", "bytes", "none"]
    source_template: SpecialTemplate = msgspec.field(name="source_frame")
    target_template: SpecialTemplate = msgspec.field(name="target_frame")
    special_tokens: dict[str, str] = {}  # such as bos_token, for chat templates
    skipped_ids: list[TokenId] = []  # the special tokens, which skip_special_tokens leaves out
    tidy_spaces: bool = False
    truncate_left: bool = False
    chat_template: str | None = None
    languages: Languages | None = None
    tool_template: str | None = None  # the chat template for calls with tools, if it is another
    sanitize_control_tokens: bool = False
    chat_control_tokens: list[str] | None = None  # None if the template's text says which they are
