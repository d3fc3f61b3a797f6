"""Running a checkpoint's Jinja chat template in a sandbox."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from runtime.core.errors import InputError, TemplateLimitError, brief
from runtime.text.chat import sandbox

Message = dict[str, Any]


def render(source: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """`messages` and `variables` must be plain data: a template can call an object's methods."""
    usual = {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        return sandbox.run(_compile(source), {**usual, **variables, "messages": messages})
    except TemplateLimitError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"The chat template refused the messages: {brief(error)}") from error


def try_render(source: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """For finding out what a template does. Empty if it refuses these messages."""
    with suppress(InputError):
        return render(source, messages, variables)
    return ""


@lru_cache(maxsize=8)
def literal_text(source: str) -> str:
    """The text and string constants in a template, with a null character between them."""
    tree = _compile(source).environment.parse(source)
    texts = [node.data for node in tree.find_all(nodes.TemplateData)]
    constants = [node.value for node in tree.find_all(nodes.Const)]
    return "\0".join(text for text in texts + constants if isinstance(text, str))


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = sandbox.Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    try:
        return environment.bounded_template(source)
    except TemplateError as error:
        raise InputError(f"The chat template is not valid Jinja: {brief(error)}") from error


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML. Templates expect these arguments, in this order."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(Extension):
    """`{% generation %}` marks text for training masks, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
