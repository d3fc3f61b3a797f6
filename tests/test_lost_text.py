"""Nothing vanishes by default: special tokens, unknown text, and what truncation keeps."""

import random
import warnings

import pytest

import runtime
from tests.support import eager, tokenizers
from tests.support.subject import Subject

KINDS = ["t5", "byt5", "marian", "bart", "llama"]


def written(subject, ids, **options):
    """The text of `ids`, as the model's own output."""
    end = subject.tokenizer.eos_token_id
    options |= {"target_prefix": ids, "max_new_tokens": 1, "forced_eos_token_id": end}
    text = subject.model.generate([5], eos_token_id=None, **options)
    assert "".join(subject.model.stream([5], eos_token_id=None, **options)) == text
    return text


def test_sentinels_and_added_special_tokens_stay(build):
    model, tokenizer, folder = build("t5", vocab_size=256)
    tokenizer.add_special_tokens({"sep_token": "<sep>"})
    tokenizer.save_pretrained(folder)
    subject = Subject.converted(model, tokenizer, folder)
    ids = tokenizer("<pad><extra_id_0> the<sep> road</s>", add_special_tokens=False).input_ids
    assert written(subject, ids) == "<extra_id_0> the<sep> road"
    assert written(subject, ids, skip_special_tokens=True) == "the road"


def test_language_codes_are_framing(build):
    subject = Subject.converted(*build("m2m_100", tokenizer=tokenizers.nllb, vocab_size=520))
    ids = subject.tokenizer("the road", add_special_tokens=False).input_ids
    assert written(subject, ids, target_lang="deu_Latn") == "the road"


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_token_is_visible(tiny, kind):
    subject = tiny(kind)
    word = subject.tokenizer(text_target="the", add_special_tokens=False).input_ids
    text = written(subject, [*word, subject.tokenizer.unk_token_id, *word])
    assert text.replace(" ", "") == "the\ufffdthe"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("skips", [True, False])
def test_skip_special_tokens_is_exactly_transformers(tiny, kind, skips):
    tokenizer, ours, rng = tiny(kind).tokenizer, tiny(kind).model.processor, random.Random(0)
    options = ours.options({"skip_special_tokens": skips})
    for _ in range(300):
        choices = (tokenizer.all_special_ids, range(len(tokenizer)), range(len(tokenizer)))
        ids = [rng.choice(rng.choice(choices)) for _ in range(rng.randrange(8))]
        expected = tokenizer.decode(ids, skip_special_tokens=skips)
        assert ours.tokenizer.decode(ids, options=options) == expected


@pytest.mark.parametrize("kind", ["t5", "marian"])
def test_text_that_the_vocabulary_cannot_spell_is_counted_and_named(tiny, kind):
    subject, texts = tiny(kind), ["the road", "Wałęsa in 北京", "the 北"]
    with pytest.warns(runtime.UnknownTextWarning) as caught:
        found = subject.model.search(texts, max_new_tokens=1)
    unknown = [
        ids.count(subject.tokenizer.unk_token_id) for ids in subject.tokenizer(texts).input_ids
    ]
    assert [best.unknown_tokens for (best,) in found] == unknown == [0, 2, 1]
    assert [best.unknown_characters for (best,) in found] == ["", "łę北京", "北"]
    assert [warning.filename for warning in caught] == [__file__]
    assert "'ł', 'ę', '北', '京'" in str(caught[0].message)
    for call in (
        lambda: subject.model.generate("北", max_new_tokens=1),
        lambda: list(subject.model.stream("北", max_new_tokens=1)),
        lambda: subject.model.score("the", "北"),
    ):
        with pytest.warns(runtime.UnknownTextWarning, match="北"):
            call()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "byt5"])
def test_a_vocabulary_of_bytes_spells_everything(tiny, kind):
    with warnings.catch_warnings(action="error"):
        (best,) = tiny(kind).model.search("Wałęsa 北京", max_new_tokens=1)
    assert best.unknown_tokens == 0


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_truncation_cuts_only_what_fills_the_template(tiny, kind):
    subject = tiny(kind)
    options = {"template": "summarize: {} Answer:", "truncate": True, "max_input_tokens": 40}
    (request,) = subject.model.processor.requests(["the road " * 500], options)
    ids = request.source or request.prompt
    text = subject.tokenizer.decode(ids, skip_special_tokens=True)
    assert (request.truncated, 36 <= len(ids) <= 40) == (True, True)
    assert (text.startswith("summarize: the road"), text.endswith(" Answer:")) == (True, True)
    with pytest.raises(runtime.InputError, match="cannot be cut"):
        subject.model.generate("the road", **options | {"max_input_tokens": 4})


@pytest.mark.parametrize(("asked", "room"), [({"max_new_tokens": 20}, 20), ({}, 150)])
def test_truncation_leaves_a_decoder_room_to_answer(tiny, asked, room):
    subject, text = tiny("gpt2"), "the road " * 900
    (best,) = subject.model.search(text, truncate=True, eos_token_id=None, **asked)
    assert (best.truncated, len(best.token_ids)) == (True, room)
    ids = subject.tokenizer(text).input_ids[: 601 - room]
    assert best.token_ids[:5] == eager.tokens(
        subject.eager, ids, max_new_tokens=5, eos_token_id=None
    )


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_score_and_generate_report_a_cut(tiny, kind):
    subject, text = tiny(kind), "the road " * 900
    with pytest.warns(runtime.TercetWarning, match="1 of 1 inputs were truncated"):
        assert len(subject.model.score(text, subject.ids(30), truncate=True)) == 30
    with pytest.warns(runtime.TercetWarning, match="1 of 2 inputs were truncated"):
        subject.model.generate([text, "a"], truncate=True, max_new_tokens=2)
