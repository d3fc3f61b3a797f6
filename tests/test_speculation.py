"""Speculative decoding changes how fast the answer comes, and never the answer."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runtime
from runtime.backends.fast.batch import FastBatch
from runtime.core.limits import MAX_LOOKUP_MATCH
from runtime.speculative import draft_model
from runtime.speculative.adaptive_length import AdaptiveLength
from runtime.speculative.draft_length import Outcome
from runtime.speculative.prompt_lookup import NgramIndex
from runtime.speculative.proposal import Proposal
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
    monkeypatch.setattr(draft_model, "MARGIN", 3)  # so that most steps have alternates
    subject = Subject.converted(*build("gpt2", n_positions=32))
    options = options | {"eos_token_id": None, "max_length": 33}
    for length in range(20, 32):
        best, *_ = subject.model.search(subject.ids(length), **options)
        assert length + len(best.token_ids) == 33


def test_prompt_lookup_proposes_no_token_that_the_decoder_lacks(build, monkeypatch):
    monkeypatch.setattr(AdaptiveLength, "draft_steps", lambda _: 0)
    monkeypatch.setattr(AdaptiveLength, "lookup_steps", lambda *most: min(5, most[-1]))
    sizes = {
        "share_encoder_decoder_embeddings": False,
        "vocab_size": 400,
        "decoder_vocab_size": 230,
    }
    subject = Subject.converted(*build("marian", **sizes))
    others = [token for token in range(230) if token != 7]
    subject.assert_matches([[7, 7, 399, 398, 2]], max_new_tokens=8, suppress_tokens=others)


def record(length, drafted, proposing, verifying, taken, looked_up=0):
    """Tell it of a step in which a lone search took `taken` tokens."""
    proposal = Proposal([], 0, 0)
    proposal.drafted, proposal.looked_up, proposal.match_length = drafted, looked_up, 3
    length.record(proposal, proposing, verifying, [Outcome(taken, taken <= proposal.steps)])


def settled_length(draft, extra, acceptance):
    """The mean draft length, given costs as shares of a plain step."""
    length, rng, depths = AdaptiveLength(31), random.Random(0), []
    for _ in range(600):
        depths.append(steps := length.draft_steps())
        accepted = next((at for at in range(steps) if rng.random() > acceptance), steps)
        record(length, steps, steps * draft, 1 + steps * extra, accepted + 1)
    return sum(depths[100:]) / len(depths[100:])


def test_draft_length_adapts_and_falls_to_zero_where_it_does_not_pay():
    assert settled_length(0.2, 0.05, acceptance=0.99) > 9
    assert 1 < settled_length(0.2, 0.05, acceptance=0.7) < 5
    assert settled_length(0.9, 0.3, acceptance=0.99) < 0.1
    assert settled_length(0.2, 0.05, acceptance=0.05) < 0.2


def test_one_slow_trial_does_not_keep_the_draft_model_off():
    length, depths = AdaptiveLength(31), []
    for _ in range(40):
        depths.append(steps := length.draft_steps())
        cold = 10 if sum(depths) == steps else 1
        record(length, steps, steps * 0.3 * cold, 1 + steps * 0.05, steps + 1)
    assert sum(depth > 8 for depth in depths[20:]) > 15


def test_a_draft_model_that_narrowly_pays_comes_back_soon_after_a_slow_spell():
    length, drafted = AdaptiveLength(7), []
    for index in range(1400):
        slowness = 1.3 if index < 1000 else 1
        drafted.append(steps := length.draft_steps())
        record(length, steps, steps * 0.6 * slowness, 1 + steps * 0.25, steps + 1)
    assert sum(map(bool, drafted[800:1000])) < 50
    assert sum(map(bool, drafted[1150:])) > 240


@pytest.mark.parametrize("beams", [1, 3])
def test_close_calls_are_checked_both_ways(subject, monkeypatch, beams):
    """A proposal then ends at a close call, where it might else go on from a wrong token."""
    outcomes = []
    monkeypatch.setattr(AdaptiveLength, "draft_steps", lambda _: 7)
    monkeypatch.setattr(AdaptiveLength, "record", lambda *arguments: outcomes.extend(arguments[-1]))

    def rejections(margin):
        outcomes.clear()
        monkeypatch.setattr(draft_model, "MARGIN", margin)
        for seed in range(6):
            options = {"min_new_tokens": 60, "max_new_tokens": 60, "no_repeat_ngram_size": 2}
            subject.model.generate(subject.ids(6, seed), num_beams=beams, **options)
        return sum(wrong for _, wrong in outcomes)

    assert rejections(0.1) < rejections(0)


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=11).map(tuple)] * 2, st.booleans())
def test_the_longest_match_is_found(read, history, searches_output):
    found = [
        (length, source, place, text[place:])
        for source, text in enumerate([read, history][: 1 + searches_output])
        for place in range(len(text))
        for length in range(2, min(MAX_LOOKUP_MATCH, place, len(history)) + 1)
        if text[place - length : place] == history[-length:]
    ]
    match = NgramIndex(read, 0 if searches_output else None).match(history)
    assert match == (max(found)[::3] if found else None)


def test_prompt_lookup_is_chosen_while_it_is_right():
    def looked_up_after(taken):
        length = AdaptiveLength(31)
        for _ in range(2):
            record(length, 0, 0, 1, 1)
        record(length, 4, 4 * 0.4, 1.2, 5)
        for _ in range(30):
            record(length, 0, 0, 1.4, taken, looked_up=8)
        return length.lookup_steps(3, drafted=0, available=20)

    assert looked_up_after(taken=9) == 20
    assert looked_up_after(taken=1) == 0


@pytest.mark.parametrize("beams", [1, 3])
def test_an_output_that_repeats_its_prompt_is_copied(tiny, monkeypatch, beams):
    subject, seen = tiny("qwen2"), []
    monkeypatch.setattr(AdaptiveLength, "draft_steps", lambda _: 0)
    monkeypatch.setattr(AdaptiveLength, "lookup_steps", lambda *most: min(5, most[-1]))
    monkeypatch.setattr(AdaptiveLength, "record", lambda *arguments: seen.extend(arguments[-1]))
    # With only two tokens allowed, every pair is in the prompt.
    others = [token for token in range(subject.eager.config.vocab_size) if token not in (7, 8)]
    prompt = random.Random(0).choices([7, 8], k=40)
    subject.assert_matches([prompt], max_new_tokens=30, num_beams=beams, suppress_tokens=others)
    assert seen
    assert beams > 1 or max(taken for taken, _ in seen) > 1
