"""Drafting changes how fast the answer comes, and never the answer."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runtime
from runtime.backends.fast.batch import FastBatch
from runtime.speculative import draft_model as drafting
from runtime.speculative.draft_length import DraftLength, Guesses
from runtime.speculative.prompt_lookup import LONGEST_MATCH, Copier
from tests.support.files import copy_of, tercet
from tests.support.subject import Subject
from tests.test_decoding import draw_filters, likely_tokens


@pytest.fixture(scope="module", params=["t5-v1.1", "bart", "qwen2", "llama-yarn"])
def subject(request, tiny):
    return tiny(request.param)


@pytest.fixture
def exact_steps(speculating, monkeypatch):
    """Counts the exact model's steps."""
    steps, step = [], FastBatch.step
    monkeypatch.setattr(FastBatch, "step", lambda *arguments: steps.append(1) or step(*arguments))
    return steps


@pytest.mark.parametrize("seed", range(12))
def test_drafted_decoding_gives_eager_modes_tokens_and_scores(subject, exact_steps, seed):
    rng = random.Random(seed)
    inputs = [subject.ids(rng.randint(1, 12), seed) for _ in range(rng.randint(1, 2))]
    options = draw_filters(rng, likely_tokens(subject, inputs[0]))
    subject.assert_matches(inputs, max_new_tokens=60, num_beams=rng.choice([1, 1, 4]), **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 3}])
def test_drafts_save_exact_steps_and_change_no_draw(subject, exact_steps, options):
    options = options | {"min_new_tokens": 80, "max_new_tokens": 80}
    drafted = subject.model.generate(subject.ids(6), **options)
    assert len(exact_steps) < 50
    undrafted = subject.model.generate(
        subject.ids(6), logits_processor=lambda _, scores: scores, **options
    )
    assert drafted == undrafted


@pytest.mark.parametrize("noise", [b"\xff", b"\x3c\x51\x80"])
def test_a_ruined_draft_changes_nothing_but_fails_parity(subject, exact_steps, tmp_path, noise):
    import onnx

    from runtime.bundle.folder import Bundle
    from runtime.loading import load_unverified

    bundle = copy_of(subject.bundle, tmp_path)
    with (bundle / "weights.bin").open("r+b") as file:
        for tensor in onnx.load(bundle / "draft.onnx", load_external_data=False).graph.initializer:
            if tensor.name.endswith(".scales"):
                place = {entry.key: entry.value for entry in tensor.external_data}
                file.seek(int(place["offset"]))
                file.write((noise * int(place["length"]))[: int(place["length"])])
    subject.assert_matches(
        [subject.ids(5)], load_unverified(Bundle.open(bundle), "cpu"), max_new_tokens=30
    )
    outcome = tercet("parity", bundle, "--source", subject.source)
    assert (outcome.status, "error: The draft graph differs" in outcome.err) == (1, True)
    with pytest.raises(runtime.BundleError, match="altered"):
        runtime.load(bundle)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 1}])
def test_proposals_stop_at_the_last_position(build, speculating, monkeypatch, options):
    monkeypatch.setattr(drafting, "_MARGIN", 3)  # so that most steps have alternates
    subject = Subject.converted(*build("gpt2", n_positions=32))
    options = options | {"eos_token_id": None, "max_length": 33}
    for length in range(20, 32):
        best, *_ = subject.model.search(subject.ids(length), **options)
        assert length + len(best.token_ids) == 33


def test_prompt_lookup_proposes_no_token_that_the_decoder_lacks(build, monkeypatch):
    monkeypatch.setattr(DraftLength, "steps", lambda _: 0)
    monkeypatch.setattr(DraftLength, "copied_steps", lambda *most: min(5, most[-1]))
    sizes = {
        "share_encoder_decoder_embeddings": False,
        "vocab_size": 400,
        "decoder_vocab_size": 230,
    }
    subject = Subject.converted(*build("marian", **sizes))
    others = [token for token in range(230) if token != 7]
    subject.assert_matches([[7, 7, 399, 398, 2]], max_new_tokens=8, suppress_tokens=others)


def planned_after(plain, draft, extra, right):
    """The depths that a planner settles on, given costs in seconds and a share of right guesses."""
    planner, rng, depths = DraftLength(sequences=1), random.Random(0), []
    for _ in range(600):
        depths.append(steps := planner.steps())
        if not steps:
            planner.record_plain(plain)
            continue
        good = next((at for at in range(steps) if rng.random() > right), steps)
        planner.record_guesses(
            Guesses(steps), steps * draft, plain + steps * extra, [(good + 1, good < steps)]
        )
    return sum(depths[100:]) / len(depths[100:])


def test_draft_length_adapts_and_drafting_turns_itself_off():
    assert planned_after(1, 0.2, 0.05, right=0.99) > 9
    assert 1 < planned_after(1, 0.2, 0.05, right=0.7) < 5
    assert planned_after(1, 0.9, 0.3, right=0.99) < 0.1
    assert planned_after(1, 0.2, 0.05, right=0.05) < 0.2


def test_one_slow_trial_does_not_keep_drafting_off():
    planner, depths = DraftLength(sequences=1), []
    for _ in range(40):
        depths.append(steps := planner.steps())
        if steps:
            cold = 10 if sum(depths) == steps else 1
            planner.record_guesses(
                Guesses(steps), steps * 0.3 * cold, 1 + steps * 0.05, [(steps + 1, False)]
            )
        else:
            planner.record_plain(1)
    assert sum(depth > 8 for depth in depths[20:]) > 15


def test_drafting_that_narrowly_pays_comes_back_soon_after_a_slow_spell():
    planner, drafted = DraftLength(sequences=4), []
    for index in range(1400):
        slowness = 1.3 if index < 1000 else 1
        drafted.append(steps := planner.steps())
        if steps:
            planner.record_guesses(
                Guesses(steps), steps * 0.6 * slowness, 1 + steps * 0.25, [(steps + 1, False)]
            )
        else:
            planner.record_plain(1)
    assert sum(map(bool, drafted[800:1000])) < 50
    assert sum(map(bool, drafted[1150:])) > 240


@pytest.mark.parametrize("beams", [1, 3])
def test_close_calls_are_checked_both_ways(subject, monkeypatch, beams):
    """A round then ends at a doubt, where it would else go on from a wrong guess."""
    outcomes = []
    monkeypatch.setattr(DraftLength, "steps", lambda _: 7)
    monkeypatch.setattr(
        DraftLength, "record_guesses", lambda *arguments: outcomes.extend(arguments[-1])
    )

    def wrong_guesses(margin):
        outcomes.clear()
        monkeypatch.setattr(drafting, "_MARGIN", margin)
        for seed in range(6):
            options = {"min_new_tokens": 60, "max_new_tokens": 60, "no_repeat_ngram_size": 2}
            subject.model.generate(subject.ids(6, seed), num_beams=beams, **options)
        return sum(wrong for _, wrong in outcomes)

    assert wrong_guesses(0.1) < wrong_guesses(0)


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=11).map(tuple)] * 2, st.booleans())
def test_the_longest_match_is_found(read, history, searches_output):
    found = [
        (length, source, place, text[place:])
        for source, text in enumerate([read, history][: 1 + searches_output])
        for place in range(len(text))
        for length in range(2, min(LONGEST_MATCH, place, len(history)) + 1)
        if text[place - length : place] == history[-length:]
    ]
    match = Copier(read, 0 if searches_output else None).match(history)
    assert match == (max(found)[::3] if found else None)


@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_4_bit_bundles_copy_by_a_rule_that_no_other_request_changes(tiny, monkeypatch, kind):
    subject, steps, step = tiny(kind, precision="int4", min_agreement=0.1), [], FastBatch.step
    monkeypatch.setattr(FastBatch, "step", lambda *arguments: steps.append(1) or step(*arguments))
    others = [token for token in range(subject.eager.config.vocab_size) if token not in (7, 8)]
    options, ids = {"max_new_tokens": 60, "suppress_tokens": others}, subject.ids(6)
    (alone,) = subject.model.search(ids, **options)
    assert len(steps) < 45
    assert subject.model.search([subject.ids(9, 1), ids], **options)[1] == [alone]
    (uncopied,) = subject.model.search(ids, logits_processor=lambda _, scores: scores, **options)
    assert uncopied.token_ids == alone.token_ids


def test_copying_is_chosen_while_it_is_right():
    def copied_after(taken):
        planner = DraftLength(sequences=1)
        for _ in range(2):
            planner.record_plain(1)
        planner.record_guesses(Guesses(4), 4 * 0.4, 1.2, [(5, False)])
        for _ in range(30):
            planner.record_guesses(Guesses(0, 8, 3), 0, 1.4, [(taken, taken <= 8)])
        return planner.copied_steps(3, drafted=0, room=20)

    assert copied_after(taken=9) == 20
    assert copied_after(taken=1) == 0


@pytest.mark.parametrize("beams", [1, 3])
def test_an_output_that_repeats_its_prompt_is_copied(tiny, monkeypatch, beams):
    subject, seen = tiny("qwen2"), []
    monkeypatch.setattr(DraftLength, "steps", lambda _: 0)
    monkeypatch.setattr(DraftLength, "copied_steps", lambda *most: min(5, most[-1]))
    monkeypatch.setattr(
        DraftLength, "record_guesses", lambda *arguments: seen.extend(arguments[-1])
    )
    # With only two tokens allowed, every pair is in the prompt.
    others = [token for token in range(subject.eager.config.vocab_size) if token not in (7, 8)]
    prompt = random.Random(0).choices([7, 8], k=40)
    subject.assert_matches([prompt], max_new_tokens=30, num_beams=beams, suppress_tokens=others)
    assert seen
    assert beams > 1 or max(taken for taken, _ in seen) > 1
