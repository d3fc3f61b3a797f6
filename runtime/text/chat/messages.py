"""Messages as callers and OpenAI's clients write them, brought to the form that templates read."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from runtime.core.errors import InputError
from runtime.text.chat.template import Message, try_render

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # in order of precedence

_PROBE = "7291"  # text that no template holds


def plain_data(value: Any) -> Any:
    """A copy made of JSON's types alone, so that a template has no object's methods to call."""

    def simpler(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "model_dump"):  # pydantic, which OpenAI's client uses
            return item.model_dump()
        if isinstance(item, str):
            return str.__str__(item)
        if getattr(item, "shape", None) == ():  # a NumPy scalar
            return item.item()
        return f"<{type(item).__name__}>"

    try:
        return msgspec.to_builtins(value, enc_hook=simpler)
    except (TypeError, RecursionError) as error:
        raise InputError(f"A chat can hold only JSON's kinds of data: {error}") from None


def normalise(messages: Sequence[Any], template: str) -> list[Message]:
    """A checked copy of the messages, which the caller may change."""
    return [_adapted(_checked(message), template) for message in plain_data(list(messages))]


def _checked(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError("Each chat message needs a 'role' and a 'content'.")
    if not {"content", "tool_calls", *REASONING_KEYS} & set(message):
        raise InputError(f"The {message['role']!r} message has no 'content'.")
    given: Message = {key: value for key, value in message.items() if value is not None}
    if reasoning := [given[key] for key in REASONING_KEYS if key in given]:
        return {"thinking": reasoning[0]} | given | {"reasoning_content": reasoning[0]}
    return given


def _adapted(message: Message, template: str) -> Message:
    """OpenAI's forms are rewritten only for a template that would garble or drop them."""
    if message["role"] == "developer" and not _forms_read_by(template).developer_role:
        message["role"] = "system"
    if isinstance(parts := message.get("content"), list | tuple) and all(map(_is_part, parts)):
        if other := [part["type"] for part in parts if part["type"] != "text"]:
            raise InputError(f"A message has a part of type {other[0]!r}. Tercet reads only text.")
        if not all(isinstance(part.get("text"), str) for part in parts):
            raise InputError("A message has a part of type 'text' with no 'text' in it.")
        if message["role"] not in _forms_read_by(template).roles_with_parts:
            message["content"] = "\n".join(part["text"] for part in parts)
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list | tuple) else ():
        function = call.get("function") if isinstance(call, dict) else None
        is_json = isinstance(function, dict) and isinstance(function.get("arguments"), str)
        if function and is_json and not _forms_read_by(template).arguments_as_json:
            try:
                function["arguments"] = json.loads(function["arguments"] or "{}")
            except ValueError as error:
                raise InputError(f"A tool call's arguments are not JSON: {error}") from None
    return message


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part


class _Forms(NamedTuple):
    developer_role: bool
    roles_with_parts: frozenset[str]  # whose content may be a list of parts
    arguments_as_json: bool  # a tool call's, as a string in place of a mapping


@lru_cache(maxsize=8)
def _forms_read_by(template: str) -> _Forms:
    def shown(*messages: Message) -> str:
        return try_render(template, list(messages), {"bos_token": "", "eos_token": ""})

    def called(arguments: Any) -> Message:
        function = {"name": "f", "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    user = {"role": "user", "content": "Hello"}

    def reads_parts(role: str) -> bool:
        message = {"role": role, "content": [{"type": "text", "text": _PROBE}]}
        before = {"assistant": [user], "tool": [user, called({})]}.get(role, [])
        text = shown(*before, message, *[user] * (role in ("system", "developer")))
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"}}' not in text

    arguments = f'{{"a": {_PROBE}}}'
    roles = ("system", "developer", "user", "assistant", "tool")
    return _Forms(
        developer_role=_PROBE in shown({"role": "developer", "content": _PROBE}, user),
        roles_with_parts=frozenset(filter(reads_parts, roles)),
        arguments_as_json=arguments in shown(user, called(arguments)),
    )
