"""The prefix cache saves work, and changes no answer."""

import pytest

import runtime
from runtime.backends.fast.prefix_cache import BLOCK_TOKENS
from tests.support import eager
from tests.support.emulated_gpu import EmulatedGpu, load_on
from tests.support.spies import Allocations, record_passes


def prefilled(passes, kind="decoder"):
    """The tokens that were computed since the last look, other than those that were scored."""
    total = sum(x.tokens - x.scored for x in passes if x.kind == kind)
    passes.clear()
    return total


@pytest.mark.usefixtures("speculating")
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mistral"])
def test_a_chat_prefills_only_its_new_turn(tiny, monkeypatch, kind, options):
    subject = tiny(kind)
    passes, history = record_passes(monkeypatch), subject.ids(50)
    options = options | {"min_new_tokens": 20, "max_new_tokens": 20}
    with runtime.load(subject.bundle, "cpu", 1) as model:
        for turn in range(3):
            (best,) = model.search(history, scored=False, **options)
            assert best.token_ids == eager.tokens(subject.eager, history, **options)
            most = 6 + BLOCK_TOKENS + 20 * ("num_beams" in options)
            assert prefilled(passes) <= (most if turn else 50)
            history = history + best.token_ids + subject.ids(5, turn)


def test_an_int8_model_gives_the_same_bits_with_and_without_it(tiny, monkeypatch):
    subject = tiny("qwen2", precision="int8", min_agreement=0.1)
    cached, plain = (runtime.load(subject.bundle, "cpu", 1, prefix_cache=x) for x in (True, False))
    passes, history = record_passes(monkeypatch), subject.ids(46)
    for turn in range(20):  # the prompts end at every place in a block
        expected = plain.search(history, min_new_tokens=6, max_new_tokens=6)
        assert prefilled(passes) == len(history) - 1
        for _ in range(2):
            assert cached.search(history, min_new_tokens=6, max_new_tokens=6) == expected
            assert not turn or prefilled(passes) < 2 * BLOCK_TOKENS + 8
        passes.clear()
        history = history + expected[0].token_ids + subject.ids(1, turn)


def test_inputs_of_one_call_share_a_system_prompt(tiny, monkeypatch):
    subject = tiny("qwen2")
    inputs = [subject.ids(64) + subject.ids(1 + seed, seed) for seed in range(8)]
    passes = record_passes(monkeypatch)
    with runtime.load(subject.bundle, "cpu", 1) as model:
        found = model.search(inputs, max_new_tokens=4)
    assert prefilled(passes) < 2 * 64
    expected = [eager.tokens(subject.eager, ids, max_new_tokens=4) for ids in inputs]
    assert [best.token_ids for (best,) in found] == expected


@pytest.mark.parametrize("lengths", [(32, 26), (48, 48), (16, 19), (32, 33)])
def test_a_restored_row_shares_a_pass_with_a_new_one(tiny, lengths):
    """ONNX Runtime's attention treats a pass as wide as its longest row as a first prompt."""
    subject, (new, restored) = tiny("qwen2"), lengths
    old = subject.ids(restored, 1)
    with runtime.load(subject.bundle, "cpu", 1) as model:
        model.generate([*old[:17], 5, 5], max_new_tokens=1)
        subject.assert_matches([subject.ids(new), old], model, max_new_tokens=3)


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen2"])
def test_one_source_is_computed_once_for_many_targets(tiny, monkeypatch, kind):
    subject = tiny(kind)
    source, targets = subject.ids(66), [subject.ids(3, seed) for seed in range(10)]
    passes, graph = record_passes(monkeypatch), "encoder" if kind == "t5-v1.1" else "decoder"
    with runtime.load(subject.bundle, "cpu", 1) as model:
        found = model.score([source] * 8, targets[:8])
        assert 65 <= prefilled(passes, graph) <= 66 + 8
        found += [model.score(source, target) for target in targets[8:]]
        assert prefilled(passes, graph) <= 2
    for target, log_probs in zip(targets, found, strict=True):
        assert log_probs == pytest.approx(eager.log_probs(subject.eager, source, target), abs=5e-4)


def test_it_works_on_a_gpu(tiny):
    subject = tiny("qwen2")
    model = load_on(EmulatedGpu(), subject.bundle)
    for seed in range(2):
        subject.assert_matches([subject.ids(40) + subject.ids(3, seed)], model, max_new_tokens=4)
    assert model.scheduler.backend.prefix_cache.size


def test_it_stays_within_the_budget_and_evicts_the_least_recent(tiny, monkeypatch):
    subject, budget = tiny("qwen2"), 400_000
    allocations, passes = Allocations(monkeypatch), record_passes(monkeypatch)
    favourite = subject.ids(66)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=budget) as model:
        for seed in range(1, 60):
            model.generate(subject.ids(66, seed), max_new_tokens=1)
            passes.clear()
            model.generate(favourite, max_new_tokens=1)
            assert prefilled(passes) == (65 if seed == 1 else 1)
        model.generate(subject.ids(66, 1), max_new_tokens=1)
        assert prefilled(passes) == 65
    assert allocations.peak <= budget
