"""A conversation as a prompt, under a call's chat options."""

from collections.abc import Sequence
from typing import Any

from runtime.core.errors import InputError, warn
from runtime.core.options import Options
from runtime.inputs.control_tokens import ControlTokens, unmarked
from runtime.text.chat.messages import REASONING_KEYS, normalise, plain_data
from runtime.text.chat.template import Message, render
from runtime.text.tokenizer import Tokenizer

_CUT_HERE = "END_OF_THE_PROMPT"


class ChatPrompt:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        spec = tokenizer.spec
        template = (options.tools is not None and spec.tool_template) or spec.chat_template
        if template is None:
            raise InputError("This model has no chat template. Pass the prompt as a string.")
        self._tokenizer = tokenizer
        self._template = template
        self._continued = options.continue_final_message
        given = dict(options.chat_template_kwargs or {})
        given |= {} if options.tools is None else {"tools": options.tools}
        if unread := [name for name in given if name not in template]:
            warn(f"The chat template does not read {' or '.join(unread)}, so it has no effect.")
        sanitizes = options.sanitize_control_tokens
        sanitizes = spec.sanitize_control_tokens if sanitizes is None else sanitizes
        self._control = ControlTokens(tokenizer, template) if sanitizes else None
        header = {"add_generation_prompt": not self._continued}
        self._variables = spec.special_tokens | header | self._marked(plain_data(given))

    def render(self, conversation: Sequence[Any]) -> str:
        messages = self._marked(normalise(conversation, self._template))
        if not self._continued:
            return render(self._template, messages, self._variables)
        # The template would close the final message, so mark where its text ends and cut there.
        _append(messages[-1], "content" if self._continued is True else self._continued)
        prompt, mark, rest = render(self._template, messages, self._variables).rpartition(_CUT_HERE)
        if not mark:
            raise InputError("The chat template leaves out the message that is to be continued.")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # as the template trims it

    def encode(self, prompt: str) -> tuple[list[int], list[str]]:
        """The ids of what `render` gave, and the stretches of it that they fail to spell."""
        if self._control is None:
            ids = self._tokenizer.encode(prompt)
        else:
            ids, prompt = self._control.encode(prompt), unmarked(prompt)
        return ids, self._tokenizer.codec.unknown(prompt, ids, as_target=False)

    def _marked(self, value: Any) -> Any:
        return value if self._control is None else self._control.mark(value)


def _append(message: Message, key: str) -> None:
    """Put the mark, and a space to show trimming, after the text that `key` holds."""
    text = message.get(key)
    if isinstance(text, list | tuple) and text and isinstance(text[-1], dict):
        return _append(text[-1], "text")
    if not isinstance(text, str):
        raise InputError(f"The final message has no {key!r} text to continue.")
    copies = [x for x in REASONING_KEYS if message.get(x) == text] if key in REASONING_KEYS else []
    message.update(dict.fromkeys([key, *copies], f"{text}{_CUT_HERE} "))
