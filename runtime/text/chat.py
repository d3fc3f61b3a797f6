"""Chat messages to a prompt, through the checkpoint's template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime.bundle import TokenizerSpec
from runtime.errors import InputError, brief


def render_chat(spec: TokenizerSpec, messages: Sequence[Mapping[str, Any]]) -> str:
    if spec.chat_template is None:
        raise InputError("This model has no chat template. Pass the prompt as a string.")
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError("Each chat message needs a 'role' and a 'content'.")
        if "content" not in message and "tool_calls" not in message:
            raise InputError(f"The {message['role']!r} message has no 'content'.")
    try:
        return _compile(spec.chat_template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **spec.special_tokens,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The chat template refused the messages: {brief(error)}") from error


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """Templates come from checkpoints, so they run sandboxed, with the helpers that they expect."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(Extension):
    """`{% generation %}` marks text for training masks, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
