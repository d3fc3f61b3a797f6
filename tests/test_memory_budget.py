"""`cache_bytes` is enforced, and changes no answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import runtime
from runtime.backends import footprint, resources
from runtime.backends.fast.cpu_backend import CpuBackend
from runtime.scheduler import worker
from runtime.scheduler.loop import Loop
from tests.support import eager
from tests.support.emulated_gpu import EmulatedGpu, load_on
from tests.support.spies import Allocations, count_calls, record_passes, wait_until

pytestmark = pytest.mark.usefixtures("speculating")

BUDGET = 300_000


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


@pytest.fixture
def preemptions(monkeypatch):
    return count_calls(monkeypatch, Loop, "_preempt")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_short_prompts_with_long_outputs_stay_within_the_budget(
    tiny, monkeypatch, preemptions, kind, threads
):
    subject, budget = tiny(kind), 2 * BUDGET
    inputs = [subject.ids(2, seed % 4) for seed in range(64)]
    expected = [eager.tokens(subject.eager, ids, **exactly(60)) for ids in inputs[:4]]
    allocations = Allocations(monkeypatch)
    with runtime.load(subject.bundle, "cpu", threads, cache_bytes=budget) as model:
        found = model.search(inputs, scored=False, **exactly(60))
    assert [best.token_ids for (best,) in found] == expected * 16
    assert budget / 8 < allocations.peak <= budget
    assert preemptions


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 1, "num_return_sequences": 2}]
)
@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_a_preempted_int8_request_gets_the_same_bits(tiny, preemptions, kind, options):
    subject = tiny(kind, precision="int8", min_agreement=0.1)
    inputs, options = [subject.ids(3, seed) for seed in range(12)], options | exactly(50)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=BUDGET) as model:
        found = model.search(inputs, **options)
    assert preemptions
    for ids, hypotheses in zip(inputs, found, strict=True):
        alone = subject.model.search(ids, **options)
        assert [x.token_ids for x in hypotheses] == [x.token_ids for x in alone]
        assert [x.score for x in hypotheses] == pytest.approx([x.score for x in alone], abs=1e-4)


@pytest.mark.parametrize("settings", [{"layout": "standard"}, {"format": "torchscript"}])
def test_the_standard_layout_preempts_too(tiny, preemptions, settings):
    subject = tiny("bart", **settings)
    with runtime.load(subject.bundle, "cpu", cache_bytes=2 * BUDGET) as model:
        subject.assert_matches([subject.ids(2, seed) for seed in range(12)], model, **exactly(30))
    assert preemptions


def test_a_gpu_preempts_too(tiny, preemptions):
    subject = tiny("qwen2")
    model = load_on(EmulatedGpu(), subject.bundle, BUDGET)
    subject.assert_matches([subject.ids(2, seed) for seed in range(12)], model, **exactly(70))
    assert preemptions


def test_a_preempted_stream_and_its_processor_see_each_token_once(tiny, preemptions):
    subject, lengths = tiny("qwen2"), []

    def note(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=BUDGET) as model:
        text = "".join(model.stream(subject.ids(2), logits_processor=note, **exactly(400)))
    assert preemptions
    assert lengths == list(range(2, 402))
    assert text == subject.model.generate(subject.ids(2), **exactly(400))


@pytest.mark.parametrize("twins", [False, True])
def test_ensembles_and_their_members_share_the_members_budgets(tiny, monkeypatch, twins):
    first, second = tiny("bart"), tiny("bart" if twins else "gpt2")
    texts, options = [f"The ferry {number}" for number in range(10)], exactly(40)
    expected = runtime.Ensemble([first.model, second.model]).generate(texts, **options)
    alone = first.model.generate(texts, **options)
    allocations = Allocations(monkeypatch)
    one = runtime.load(first.bundle, "cpu", 1, cache_bytes=BUDGET)
    other = one if twins else runtime.load(second.bundle, "cpu", 1, cache_bytes=BUDGET)
    models = [runtime.Ensemble([one, other]), one, runtime.Ensemble([other, one])]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda model: model.generate(texts, **options), models))
    assert found[:2] == [expected, alone]
    assert allocations.peak <= BUDGET * (1 if twins else 2)


@pytest.mark.parametrize("settings", [{}, {"layout": "standard"}])
def test_a_request_that_could_never_fit_is_refused_at_once(tiny, monkeypatch, settings):
    subject = tiny("t5-v1.1", **settings)
    rounds = count_calls(monkeypatch, Loop, "run_round")
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=BUDGET) as model:
        for call in (
            lambda: model.generate(subject.ids(3000)),
            lambda: model.stream("a", **exactly(5000)),
            lambda: model.score("a", subject.ids(5000)),
        ):
            with pytest.raises(runtime.InputError, match=r"cache_bytes of about .* with 0.30 MB"):
                call()
        assert not rounds
        good, bad = model.search_each([subject.ids(4), subject.ids(3000)], max_new_tokens=3)
    assert (len(good), type(bad)) == (1, runtime.InputError)


@pytest.mark.parametrize("settings", [{}, {"layout": "standard"}])
def test_an_output_that_outgrows_the_budget_fails_alone(tiny, settings):
    subject = tiny("qwen2", **settings)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=100_000) as model:
        with pytest.raises(runtime.InputError, match="outgrown"):
            model.generate("a", max_new_tokens=2000, eos_token_id=None)
        subject.assert_matches([subject.ids(5)], model, max_new_tokens=5)


def test_scoring_holds_only_as_many_logits_as_the_budget_allows(tiny, monkeypatch):
    subject, budget = tiny("t5-v1.1"), 4_000_000
    inputs, targets = ([subject.ids(n, seed) for seed in range(40)] for n in (4, 30))
    passes = record_passes(monkeypatch)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=budget) as model:
        found = model.score(inputs, targets)
    for ids, target, log_probs in zip(inputs, targets, found, strict=True):
        assert log_probs == pytest.approx(eager.log_probs(subject.eager, ids, target), abs=5e-4)
    assert 30 < max(x.scored for x in passes) < budget / 16 / (4 * subject.eager.config.vocab_size)


def test_memory_goes_back_when_idle(tiny, monkeypatch):
    subject = tiny("qwen2")
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(footprint, "_WORTH_RETURNING", 10_000)
    shrinks = count_calls(monkeypatch, CpuBackend, "_shrink_arenas")
    allocations = Allocations(monkeypatch)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=2_000_000) as model:
        model.generate([subject.ids(40, seed) for seed in range(20)], max_new_tokens=2)
        wait_until(lambda: allocations.peak and not allocations.live)
    assert shrinks


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("memory.max", "2000000000\n", 500_000_000),
        ("memory/memory.limit_in_bytes", "2000000000\n", 500_000_000),
        ("memory.max", "max\n", None),
    ],
)
def test_the_default_follows_the_containers_memory(
    tiny, tmp_path, monkeypatch, name, content, expected
):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    with runtime.load(tiny("qwen2").bundle, "cpu") as model:
        machine = resources.psutil.virtual_memory().total
        assert model.scheduler.backend.budget.size == (expected or machine // 4)


@pytest.mark.parametrize("size", [0, -1, "1GB", True, float("nan"), float("inf")])
def test_a_bad_budget_is_refused(tiny, size):
    with pytest.raises(runtime.OptionError, match="cache_bytes"):
        runtime.load(tiny("qwen2").bundle, cache_bytes=size)
