"""Every decoding mode and option against `model.generate`."""

import collections
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import runtime
from runtime.core.arrays import best_indices
from runtime.core.scores import rank
from runtime.decoding.logits_processors import LogitsProcessors
from runtime.decoding.sampling import Sampler
from tests.support import eager
from tests.support.files import edit_json
from tests.support.subject import Subject

KINDS = ["t5", "bart", "llama", "gpt2"]


def likely_tokens(subject, ids):
    """Tokens that the model does produce, so that options about them have an effect."""
    outputs, _ = eager.generate(
        subject.eager, ids, max_new_tokens=10, num_beams=3, num_return_sequences=3
    )
    return [token for row, _ in outputs for token in row]


def draw_filters(rng, likely):
    free = [token for token in likely if token not in (2, 151, 152)]  # those may be forced

    def some():
        return sorted(set(rng.choices(free, k=rng.randint(1, 3))))

    start = rng.randrange(len(likely))
    choices = {
        "eos_token_id": rng.choice([some(), rng.choice(likely)]),
        "repetition_penalty": rng.choice([0.7, 1.2, 3.0]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 2),
        rng.choice(["min_length", "min_new_tokens"]): rng.randint(1, 9),
        "bad_words_ids": [likely[start : start + 2], likely[start : start + 3], some()[:1]],
        "suppress_tokens": some(),
        "begin_suppress_tokens": free[:2],
        "forced_bos_token_id": 151,
        "forced_eos_token_id": rng.choice([2, 152]),
        "renormalize_logits": True,
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.35}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", KINDS)
def test_random_options_give_transformers_tokens_and_scores(tiny, kind, seed):
    subject, rng = tiny(kind), random.Random(f"{kind} {seed}")
    inputs = [subject.ids(rng.randint(1, 12), seed) for _ in range(2)]
    options = draw_filters(rng, likely_tokens(subject, inputs[0]))
    options |= rng.choice([{"max_new_tokens": rng.randint(1, 18)}, {"max_length": 22}])
    if rng.random() < 0.6:
        beams = rng.choice([2, 3, 5])
        options |= {
            "num_beams": beams,
            "num_return_sequences": rng.randint(1, beams),
            "length_penalty": rng.choice([-0.5, 0.0, 1.0, 2.0]),
            "early_stopping": rng.choice([True, False, "never"]),
        }
    subject.assert_matches(inputs, **options)


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("beams", [2, 4])
def test_beams_with_a_likely_end_token(tiny, beams, length_penalty, early_stopping):
    subject = tiny("t5-v1.1")
    inputs = [subject.ids(7, seed) for seed in range(3)]
    end = collections.Counter(likely_tokens(subject, inputs[0])).most_common(1)[0][0]
    subject.assert_matches(
        inputs,
        num_beams=beams,
        num_return_sequences=beams,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        eos_token_id=end,
        max_new_tokens=20,
    )


@pytest.mark.parametrize("kind", ["t5-v1.1", "mistral"])
def test_many_long_beams_survive_cache_compaction(tiny, kind):
    subject = tiny(kind)
    subject.assert_matches([subject.ids(9)], num_beams=8, min_new_tokens=90, max_new_tokens=90)


def test_more_beams_than_a_step_has_candidates(tiny):
    subject = tiny("t5-v1.1")
    subject.assert_matches([subject.ids(5)], num_beams=40, num_return_sequences=5, max_new_tokens=4)


@pytest.mark.parametrize("seed", range(30))
def test_sampling_filters_leave_transformers_distribution(tiny, seed):
    subject, rng = tiny(KINDS[seed % len(KINDS)]), random.Random(seed)
    ids = subject.ids(6, seed)
    options = draw_filters(rng, likely_tokens(subject, ids)) | {
        "do_sample": True,
        "max_new_tokens": 6,
        "temperature": rng.choice([0.3, 1.0, 1.7]),
        "top_k": rng.choice([0, 1, 5, 50, 100]),
        "top_p": rng.choice([0.0, 0.5, 0.95, 1.0]),
        "min_p": rng.choice([None, 0.05, 0.5]),
    }
    torch.manual_seed(seed)
    ((tokens, _),), output = eager.generate(subject.eager, ids, output_logits=True, **options)
    (request,) = subject.model.processor.requests([ids], options)
    filters, sampler = LogitsProcessors(request), Sampler(request)
    for step, (raw, filtered) in enumerate(zip(output.logits, output.scores, strict=True)):
        history = (*request.prompt, *tokens[:step])
        (choices,) = filters.choices(rank(raw.numpy()), [history], sampler.count, [()])
        kept, values = sampler.narrow(choices)
        found = np.zeros(raw.shape[1])
        found[kept] = torch.tensor(values).softmax(0)
        np.testing.assert_allclose(found, filtered[0].softmax(0), atol=1e-5)


@pytest.mark.parametrize("top_k", [0, 8])
def test_draws_follow_the_filtered_distribution(tiny, top_k):
    subject = tiny("llama")
    ids = subject.ids(5)
    options = {"do_sample": True, "top_k": top_k, "top_p": 0.8, "temperature": 0.8}
    expected = eager.generate(subject.eager, ids, max_new_tokens=1, **options)[1].scores[0][0]
    expected = expected.softmax(0).numpy()
    counts = np.zeros(len(expected))
    for seed in range(60):
        for drawn in subject.model.search(
            ids, seed=seed, num_return_sequences=64, max_new_tokens=1, **options
        ):
            counts[drawn.token_ids[0]] += 1
    possible, total = expected > 0, counts.sum()
    assert not counts[~possible].any()
    chi_square = ((counts - total * expected)[possible] ** 2 / (total * expected[possible])).sum()
    assert chi_square < possible.sum() + 4 * np.sqrt(2 * possible.sum())


@pytest.mark.parametrize("beams", [1, 3])
def test_a_seed_repeats_a_sample_whatever_the_batch(tiny, beams):
    subject = tiny("llama")
    ids, options = subject.ids(5), {"do_sample": True, "num_beams": beams, "max_new_tokens": 20}
    first = subject.model.generate(ids, seed=1, **options)
    assert subject.model.generate([subject.ids(30), ids], seed=1, **options)[1] == first
    assert subject.model.generate(ids, seed=2, **options) != first
    assert len({subject.model.generate(ids, **options) for _ in range(4)}) > 1


def test_beam_sampling_with_no_freedom_is_beam_search(tiny):
    subject = tiny("llama")  # two beams of two tokens each are all drawn, by both sides
    subject.assert_matches([subject.ids(5)], do_sample=True, num_beams=2, top_k=2, max_new_tokens=8)


@pytest.mark.parametrize(("kind", "start"), [("pegasus", 0), ("bart", 2)])
def test_the_start_token_need_not_be_padding(tiny, kind, start):
    subject = tiny(kind)
    assert subject.eager.generation_config.decoder_start_token_id == start
    assert subject.eager.generation_config.pad_token_id == 1
    subject.assert_matches([subject.ids(5)], max_new_tokens=8)
    subject.assert_matches([subject.ids(5)], max_new_tokens=8, decoder_start_token_id=9)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_checkpoint_defaults_apply(build, file):
    defaults = {
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 2,
        "min_length": 9,
        "max_length": 15,
        "no_repeat_ngram_size": 2,
        "num_beams": 3,
        "length_penalty": 2.0,
    }
    model, tokenizer, folder = build("bart")
    model.final_logits_bias[0, 2] = 6
    model.save_pretrained(folder)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit_json(folder / file, **defaults)
    model.generation_config.update(**defaults)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    (best,) = subject.assert_matches([subject.ids(8)])[0]
    assert (best.token_ids[0], best.token_ids[-1]) == (0, 2)
    assert len(best.token_ids) >= 9
    subject.assert_matches([subject.ids(8)], num_beams=1, forced_bos_token_id=None, min_length=0)


def test_ngram_blocking_breaks_a_loop(tiny):
    subject = tiny("t5")

    def repeats(tokens):
        trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
        return len(set(trigrams)) < len(trigrams)

    inputs = [subject.ids(5)]
    assert repeats(subject.assert_matches(inputs, max_new_tokens=60)[0][0].token_ids)
    blocked = subject.assert_matches(inputs, max_new_tokens=60, no_repeat_ngram_size=3)
    assert not repeats(blocked[0][0].token_ids)


@pytest.mark.parametrize("renormalize", [False, True])
def test_marian_never_emits_its_banned_padding(build, renormalize):
    model, tokenizer, folder = build("marian")
    model.final_logits_bias[0, 1] = 12
    model.generation_config.update(bad_words_ids=[[1]], renormalize_logits=renormalize)
    subject = Subject.converted(model, tokenizer, folder)
    inputs = [subject.ids(6)]
    assert eager.tokens(model, inputs[0], max_new_tokens=1, bad_words_ids=None) == [1]
    for beams in (1, 4):
        (best,) = subject.assert_matches(inputs, max_new_tokens=10, num_beams=beams)[0]
        assert 1 not in best.token_ids


def test_bans_that_exhaust_the_candidates_fall_back_on_all_logits(tiny):
    subject = tiny("gpt2")
    ids = subject.ids(5)
    best = eager.logits(subject.eager, ids, [0])[0].topk(100).indices.tolist()
    subject.assert_matches([ids], suppress_tokens=best, max_new_tokens=5)


def test_banning_everything_is_an_error(tiny):
    subject = tiny("gpt2")
    with pytest.raises(runtime.InputError, match="ban every token"):
        subject.model.generate("a", suppress_tokens=list(range(subject.eager.config.vocab_size)))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["t5-v1.1", "llama", "gpt2"])
def test_stop_strings_end_where_transformers_does(tiny, kind, beams):
    subject, stopped = tiny(kind), 0
    for seed in range(6):
        ids = subject.ids(6, seed)
        text = subject.model.generate(ids, max_new_tokens=16)
        stop = next(
            (text[i : i + 2] for i in range(3, len(text) - 1) if text[i : i + 2].isascii()), "zz"
        )
        options = {"stop_strings": [stop, "never seen"], "max_new_tokens": 16, "num_beams": beams}
        (best,) = subject.model.search(ids, **options)
        assert best.token_ids == eager.tokens(
            subject.eager, ids, tokenizer=subject.tokenizer, **options
        )
        stopped += best.finish_reason == "stop"
    assert stopped


@pytest.mark.parametrize("beams", [1, 3])
def test_a_target_prefix_is_transformers_decoder_input(tiny, beams):
    subject = tiny("bart")
    ids, options = (
        subject.ids(6),
        {"max_new_tokens": 6, "num_beams": beams, "forced_bos_token_id": 0},
    )
    prefixes = ["The ferry", "Prices"]
    found = subject.model.search([ids, ids], target_prefix=prefixes, **options)
    for prefix, (best,) in zip(prefixes, found, strict=True):
        start = [2, 0, *subject.tokenizer(prefix, add_special_tokens=False)["input_ids"]]
        assert best.token_ids == eager.tokens(subject.eager, ids, prefix=start, **options)
        assert best.text.startswith(prefix)


@pytest.mark.parametrize("beams", [1, 3])
def test_own_and_transformers_logits_processors(tiny, beams):
    subject = tiny("t5-v1.1")
    inputs, options = [subject.ids(6), subject.ids(3)], {"max_new_tokens": 10, "num_beams": beams}

    def favour_successor(input_ids, scores):
        scores[range(len(scores)), (input_ids[:, -1] + 1) % 100] += 4
        return scores

    theirs = transformers.LogitsProcessorList(
        [
            transformers.PrefixConstrainedLogitsProcessor(lambda *_: list(range(3, 120)), beams),
            transformers.RepetitionPenaltyLogitsProcessor(1.1),
            favour_successor,
        ]
    )
    plain = subject.model.generate(inputs, **options)
    subject.assert_matches(inputs, logits_processor=theirs, **options)
    subject.assert_matches(inputs, logits_processor=[favour_successor], **options)
    assert subject.model.generate(inputs, logits_processor=favour_successor, **options) != plain


@given(st.integers(0, 999), st.integers(1, 9000), st.integers(1, 70), st.integers(2, 10_000))
def test_best_indices_is_a_stable_sort(seed, size, count, distinct):
    values = np.random.default_rng(seed).integers(0, distinct, size).astype(np.float32)
    values[values == 1] = -np.inf
    expected = sorted(range(size), key=lambda index: -values[index])[:count]
    assert best_indices(values, count).tolist() == expected
