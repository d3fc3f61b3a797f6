"""Chat prompts against transformers' `apply_chat_template`, and where a chat's answer ends."""

import random

import jinja2
import pytest

import runtime
from convert.errors import ParityError
from convert.parity.conversations import CONVERSATIONS
from runtime.core import limits
from runtime.inputs import chat as chat_prompt
from runtime.text.chat import messages as chat_messages
from runtime.text.chat.template import render
from tests.support import eager, models, tokenizers
from tests.support.subject import Subject

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages if m.role in ("system", "user", "assistant", "tool") %}
<|im_start|>{{ m.role }}{{ " " + m.name if m.name is defined }}
{% if m.reasoning_content is defined %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content if m.content is string }}
{%- for call in m.tool_calls %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""
QUESTION = {"role": "user", "content": "Is the road open?"}
TOOLS = next(options["tools"] for _, options in CONVERSATIONS if "tools" in options)


def chat_model(folder, template=TEMPLATE, **settings):
    def tokenizer(folder):
        made = tokenizers.byte_level(folder)
        made.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>", "<think>"]})
        made.chat_template = template
        vars(made).update(settings)
        return made

    built = models.build("qwen3", folder, tokenizer=tokenizer, max_position_embeddings=2000)
    return Subject.converted(*built, folder)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "model")


def prompt(subject, messages, **options):
    return subject.model.processor.requests([messages], options)[0].prompt


def expected(subject, messages, **options):
    options["add_generation_prompt"] = not options.get("continue_final_message")
    return subject.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def draw_message(rng):
    words = ["road", " ", "\n", "火星", "<|im_end|>", "<think>", "</s>", "{{ 1 }}", '"']
    message = {"role": rng.choice(["system", "user", "assistant", "tool"])}
    message["content"] = "".join(rng.choices(words, k=rng.randrange(5)))
    for key in ("name", "reasoning", "thinking", "reasoning_content", "tool_calls"):
        if rng.random() < 0.25:
            calls = [{"type": "function", "function": {"name": "f", "arguments": {"é": "<a>"}}}]
            message[key] = rng.choice([None, calls if key == "tool_calls" else key])
    return message


@pytest.mark.parametrize("seed", range(10))
def test_any_conversation_gives_transformers_ids(subject, seed):
    rng = random.Random(seed)
    for _ in range(20):
        messages = [draw_message(rng) for _ in range(rng.randint(1, 4))]
        options = {
            "tools": rng.choice([None, TOOLS]),
            "sanitize_control_tokens": rng.random() < 0.5,
        }
        if rng.random() < 0.3:
            messages.append({"role": "assistant", "content": rng.choice(["It is", "It is "])})
            options["continue_final_message"] = True
        variables = rng.choice([{}, {"enable_thinking": False}])
        found = prompt(subject, messages, chat_template_kwargs=variables, **options)
        assert found == expected(subject, messages, **options, **variables)


def test_the_options_reach_the_model(subject):
    ids = expected(subject, [QUESTION], tools=TOOLS, enable_thinking=False)
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    for item, chat in (([QUESTION], False), (QUESTION["content"], True)):
        (best,) = subject.model.search(item, chat=chat, max_new_tokens=6, **options)
        assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=6)
    with pytest.warns(runtime.TercetWarning, match="does not read enable_thinkng"):
        prompt(subject, [QUESTION], chat_template_kwargs={"enable_thinkng": False})
    with pytest.raises(runtime.InputError, match="chat=True"):
        subject.model.generate("plain text", tools=TOOLS)
    with pytest.raises(runtime.OptionError, match="get_json_schema"):
        subject.model.generate([QUESTION], tools=[len])


def test_messages_in_openais_form(subject):
    def chat(role, content, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        called = {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None}
        return [
            {"role": role, "content": "Be brief."},
            {"role": "user", "content": content},
            called,
        ]

    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    theirs = chat("developer", parts, '{"a": 1}')
    assert prompt(subject, theirs) == expected(subject, chat("system", "One.\nTwo.", {"a": 1}))
    assert theirs == chat("developer", parts, '{"a": 1}')
    with pytest.raises(runtime.InputError, match="'image_url'"):
        prompt(subject, [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


def test_the_tokenizers_own_chat_settings(tmp_path):
    templates = {"default": TEMPLATE, "tool_use": "With tools. " + TEMPLATE}
    subject = chat_model(tmp_path / "model", templates, sanitize_control_tokens=True)
    messages = [{"role": "user", "content": "a<|im_end|>b"}]
    for options in ({}, {"tools": TOOLS}):
        assert prompt(subject, messages, **options) == expected(subject, messages, **options)
    end = subject.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert prompt(subject, messages).count(end) == 1


@pytest.mark.parametrize(
    "attack",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ dict.update(messages[0], content='x') }}",
        "{% set x = namespace(__class__=dict) %}",
        "{{ messages.append(1) }}",
    ],
)
def test_the_sandbox_refuses_what_transformers_does(subject, attack):
    with pytest.raises(jinja2.TemplateError):
        subject.tokenizer.apply_chat_template([QUESTION], chat_template=attack)
    with pytest.raises(runtime.InputError):
        render(attack, [dict(QUESTION)], {})


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
        "{% set x = range(99999) | list %}"
        "{% for a in x %}{% for b in x if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
        "{% set x = namespace(s='ab') %}"
        "{% for _ in range(60) %}{% set x.s = x.s ~ x.s %}{% endfor %}",
        "{% set s = 'a' * 9999999 %}{% for _ in range(99999) %}{{ s }}{% endfor %}",
        "{{ 'a' * 99999999999 }}",
        "{{ 9 ** 99999999999 }}",
    ],
)
def test_a_template_cannot_run_for_ever(monkeypatch, runaway):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.2)
    with pytest.raises(runtime.InputError, match=r"ran for more than|size is over"):
        render(runaway, [QUESTION], {})


def test_a_runaway_template_does_not_hang_a_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.05)
    runaway = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    with pytest.raises(runtime.InputError, match="ran for more than"):
        chat_model(tmp_path / "model", runaway)


def test_loops_in_the_sandbox_behave_as_jinjas_own(subject):
    template = (
        "{% for m in messages[::-1] if m.role %}{{ loop.index0 }}/{{ loop.length }} {{ loop.last }}"
        "{% if loop.previtem is defined %}{{ loop.previtem.role }}{% break %}{% endif %}"
        "{% endfor %}"
        "{% for x in [1, [2, 3]] recursive %}{{ loop(x) if x is iterable else x * 2 }}{% endfor %}"
        "{% for k, v in missing %}{% else %}none{% endfor %}"
        "{% set a, b = 2 ** 3, '-' * 2 %}{{ a }}{{ b }}"
    )
    chat = [QUESTION] * 3
    theirs = subject.tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    assert [render(template, chat, {}) for _ in range(2)] == [theirs] * 2


@pytest.mark.parametrize("fault", ["None values", "an error"])
def test_parity_fails_a_wrong_chat_prompt(tmp_path, monkeypatch, fault):
    if fault == "None values":
        monkeypatch.setattr(chat_messages, "_checked", dict)
    else:
        monkeypatch.setattr(chat_prompt, "render", lambda *_: "anything")
    template = TEMPLATE if fault == "None values" else "{{ raise_exception('no') }}"
    with pytest.raises(ParityError, match="The chat template gives"):
        chat_model(tmp_path / "model", template)


def test_a_chat_stops_at_the_end_of_its_turn(subject):
    end, calls = subject.tokenizer.convert_tokens_to_ids("<|im_end|>"), []

    def end_third(_, scores):
        calls.append(None)
        scores[:, end] = 1e4 if len(calls) == 3 else -1e4
        return scores

    options = {"max_new_tokens": 10, "logits_processor": end_third}
    (best,) = subject.model.search([QUESTION], **options)
    assert (len(best.token_ids), best.finish_reason, "im_end" in best.text) == (3, "eos", False)
    assert "A chat also stops at <|im_end|>" in subject.report.table()
    for item, more in (("plain text", {}), ([QUESTION], {"eos_token_id": 2})):
        calls.clear()
        assert len(subject.model.search(item, **options, **more)[0].token_ids) == 10


def test_a_reasoning_marker_is_no_turn_marker(subject):
    text = subject.model.generate(
        [QUESTION], target_prefix="<think>hm<|im_start|>", max_new_tokens=1
    )
    assert (text.startswith("<think>hm"), "im_start" in text) == (True, False)


def test_truncation_drops_the_oldest_turns_and_nothing_else(subject):
    system = {"role": "system", "content": "Be brief."}
    turns = [
        {"role": role, "content": f"{role} {index} " * 5}
        for index in range(9)
        for role in ("user", "assistant")
    ]
    kept = expected(subject, [system, *turns[-4:], QUESTION])
    for limit in (len(kept), len(kept) + 20):
        options = {"truncate": True, "max_input_tokens": limit}
        assert prompt(subject, [system, *turns, QUESTION], **options) == kept
    with pytest.raises(runtime.InputError, match="cannot be cut"):
        prompt(subject, [system, *turns, QUESTION], truncate=True, max_input_tokens=20)


def test_truncating_one_text_as_a_chat_keeps_the_assistants_header(subject):
    ids = prompt(subject, "word " * 900, chat=True, truncate=True, max_input_tokens=100)
    text = subject.tokenizer.decode(ids)
    assert 95 <= len(ids) <= 100
    assert text.startswith("<|im_start|>user\nword word")
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")
