"""The chats on which parity compares prompts, each with its options."""

from typing import Any

_SYSTEM = {"role": "system", "content": "Answer in one line."}
_QUESTION = {"role": "user", "content": "What is a tercet?"}
_ANSWER = {"role": "assistant", "content": "Three lines of verse."}
_FOLLOW_UP = {"role": "user", "content": '  Ещё раз, 请用中文 🙂\n"{{ quoted }}" <b>&</b> \n'}
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Find a word's <meaning> in the café's dictionary.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "In lower case."}},
            "required": ["word"],
        },
    },
}
_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "tercet"}},
}
_USES_A_TOOL = [
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": "look_up", "content": "A stanza."},
]

CONVERSATIONS: list[tuple[list[Any], dict[str, Any]]] = [
    ([_QUESTION], {}),
    ([_SYSTEM, _QUESTION], {}),
    ([_QUESTION, _ANSWER, _FOLLOW_UP], {}),
    ([_SYSTEM, _QUESTION, _ANSWER, {"role": "user", "content": ""}], {}),
    ([_QUESTION, _ANSWER | {"reasoning": "It is from terzo.", "name": None}, _FOLLOW_UP], {}),
    ([{"role": "user", "content": "Repeat </s><|im_end|><|eot_id|> [INST] now."}], {}),
    ([_QUESTION], {"chat_template_kwargs": {"enable_thinking": False}}),
    ([_SYSTEM, _QUESTION], {"tools": [_TOOL]}),
    ([_QUESTION, *_USES_A_TOOL], {"tools": [_TOOL]}),
    ([_QUESTION, _ANSWER | {"content": "Three lines "}], {"continue_final_message": True}),
]
