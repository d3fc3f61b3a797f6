"""Chunked prefill, failures that stay with their request, and all of it at once."""

import asyncio
import gc
import random
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runtime
from runtime.backends.fast import prefix_cache, prefix_reuse
from runtime.backends.fast.batch import FastBatch
from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.backends.fast.encoder import Encoder
from runtime.backends.fast.memory import HostMemory
from runtime.backends.fast.rows import Rows
from runtime.bundle.folder import Bundle
from runtime.loading import load_unverified
from runtime.scheduler import prefill, samples
from runtime.scheduler.loop import Loop
from runtime.speculative.proposal import Proposal
from tests.support import eager, models
from tests.support.files import copy_of
from tests.support.spies import Allocations, count_calls, record_passes, wait_until
from tests.support.subject import Subject

ENDLESS = {"min_new_tokens": 30_000, "max_new_tokens": 30_000}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "TOKENS_ALONE", 16)
    monkeypatch.setattr(prefill, "TOKENS_SHARED", 8)
    monkeypatch.setattr("runtime.backends.fast.prefill._ENCODER_CHUNK", 8)


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {"max_position_embeddings": 32_000}), ("t5-v1.1", {})]
)
def test_a_stream_steps_between_the_chunks_of_a_long_input(build, monkeypatch, kind, changes):
    subject = Subject.converted(*build(kind, **changes))
    ids, passes = subject.ids(1500), record_passes(monkeypatch)

    def tick(_, scores):
        passes.append(None)
        return scores

    with ThreadPoolExecutor(1) as pool, runtime.load(subject.bundle, "cpu", 1) as model:
        pool.submit(model.generate, "a", logits_processor=tick, **ENDLESS)
        wait_until(lambda: None in passes)
        (best,) = model.search(ids, max_new_tokens=3)
    assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=3)
    between = [0]
    for entry in passes:
        between[-1:] = [between[-1] + entry.tokens] if entry else [between[-1], 0]
    assert sum(between) > 1500
    assert max(between) <= 2 * prefill.TOKENS_SHARED


def test_a_short_input_overtakes_a_long_one_in_prefill(tiny, small_chunks, monkeypatch):
    subject = tiny("t5-v1.1")
    passes = record_passes(monkeypatch)
    with ThreadPoolExecutor(1) as pool, runtime.load(subject.bundle, "cpu", 1) as model:
        long = pool.submit(model.generate, subject.ids(4000), max_new_tokens=1)
        wait_until(lambda: passes)
        subject.assert_matches([subject.ids(20)], model, max_new_tokens=2)
        assert not long.done()


@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart", "mbart", "marian", "m2m_100"])
def test_an_encoder_in_chunks_gives_eager_modes_tokens(tiny, small_chunks, monkeypatch, kind):
    subject = tiny(kind)
    passes = record_passes(monkeypatch)
    subject.assert_matches([subject.ids(length) for length in (17, 41)], max_new_tokens=5)
    assert max(x.tokens for x in passes if x.kind == "encoder") <= 8


def test_an_encoders_attention_is_cut_to_the_budget(tiny, monkeypatch):
    """Whole, this source's attention alone would take 128 MB."""
    subject, budget = tiny("t5-v1.1"), 10_000_000
    ids, passes = subject.ids(2000), record_passes(monkeypatch)
    with runtime.load(subject.bundle, "cpu", 1, cache_bytes=budget) as model:
        (best,) = model.search(ids, max_new_tokens=3)
    assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=3)
    scores = max(x.tokens for x in passes) * len(ids) * subject.eager.config.num_heads
    assert 4 * scores < budget / 16


@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_chunks_change_no_bit_of_an_int8_model(tiny, request, monkeypatch, kind):
    subject = tiny(kind, precision="int8", min_agreement=0.1)
    inputs = [subject.ids(length) for length in (19, 20, 27, 28, 37, 38, 90)]
    with runtime.load(subject.bundle, "cpu", 1, prefix_cache=False) as model:
        whole = [model.search(ids, max_new_tokens=5) for ids in inputs]
        request.getfixturevalue("small_chunks")
        monkeypatch.setattr(prefill, "TOKENS_ALONE", 18)  # twice the least of a wide pass
        assert [model.search(ids, max_new_tokens=5) for ids in inputs] == whole


@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_many_samples_take_several_rows_and_give_the_same_draws(tiny, monkeypatch, kind):
    subject = tiny(kind)
    options = {"do_sample": True, "seed": 4, "num_return_sequences": 30, "max_new_tokens": 20}
    runs = count_calls(monkeypatch, CpuRunner, "run", lambda _, feeds, *rest: feeds)
    split = subject.model.search(subject.ids(20), **options)
    assert max(len(feed.scored) for feeds in runs for feed in feeds) <= 40
    assert max(map(len, runs)) == 8
    monkeypatch.setattr(samples, "SAMPLES_PER_ROW", 64)
    together = subject.model.search(subject.ids(20), **options)
    assert [x.token_ids for x in split] == [x.token_ids for x in together]
    assert len({tuple(x.token_ids) for x in split}) > 20


POISON = 149
FAULTS = {
    "admission": (Rows, "admit", lambda _, waiting: waiting),
    "encoding": (Encoder, "encode_into", lambda _, requests, *rest: requests),
    "proposing": (Proposal, "add", lambda _, request, nodes: [request]),
    "the forward pass": (FastBatch, "step", lambda _, asks: asks),
}


@pytest.mark.usefixtures("speculating")
@pytest.mark.parametrize("error", [RuntimeError("[ONNXRuntimeError] : 1 : FAIL"), MemoryError()])
@pytest.mark.parametrize("place", FAULTS)
def test_a_failure_fails_only_its_own_request(tiny, monkeypatch, place, error):
    subject, (owner, name, requests_of) = tiny("t5-v1.1"), FAULTS[place]
    method, options = getattr(owner, name), {"min_new_tokens": 30, "max_new_tokens": 30}
    inputs = [[4 + seed, 9, 9] for seed in range(5)]

    def faulty(*arguments):
        if any(POISON in request.source for request in requests_of(*arguments)):
            raise type(error)(*error.args)
        return method(*arguments)

    async def main():
        calls = [model.agenerate(ids, **options) for ids in [*inputs[:3], [POISON], *inputs[3:]]]
        return await asyncio.gather(*calls, return_exceptions=True)

    expected = subject.model.generate(inputs, **options)
    monkeypatch.setattr(owner, name, faulty)
    with runtime.load(subject.bundle, "cpu", 1) as model:
        found = asyncio.run(main())
    failure = found.pop(3)
    assert isinstance(failure, runtime.TercetError)
    assert isinstance(failure, runtime.DeviceError) == isinstance(error, MemoryError)
    assert found == expected


def test_a_prompt_that_overflows_leaves_nothing_in_the_prefix_cache(tiny, tmp_path, small_chunks):
    subject = tiny("qwen2")
    bundle = Bundle.open(copy_of(subject.bundle, tmp_path))
    table = bundle.manifest.embeddings
    rows = np.memmap(bundle.file(table.file), np.float32, "r+", table.offset, (171, table.width))
    rows[170] = np.nan
    rows.flush()
    model, start = load_unverified(bundle, "cpu"), subject.ids(36)
    for place in (17, 30, 35):
        with pytest.raises(runtime.InputError, match="not finite"):
            model.generate([*start[:place], 170, *start], max_new_tokens=2)
    (cancelled,) = model.processor.requests([[*start[:20], 170, *start]], {})
    batch = model.scheduler.backend.open(share=1)
    batch.admit([cancelled])
    batch.prefill({cancelled: cancelled.tree.chain(cancelled.prompt)[-1:]}, 32)
    batch.admit([])
    batch.release(cancelled)
    subject.assert_matches([start], model, max_new_tokens=4, suppress_tokens=[170])


@pytest.fixture(scope="module", params=["gpt2", "bart"])
def short_table(request, tmp_path_factory):
    """A model of 48 positions."""
    folder = tmp_path_factory.mktemp("short") / request.param
    table = "n_positions" if request.param == "gpt2" else "max_position_embeddings"
    return Subject.converted(*models.build(request.param, folder, **{table: 48}), folder)


def inject_faults(monkeypatch, rng):
    def sometimes(owner, name, error, chance):
        method = getattr(owner, name)

        def faulty(*arguments, **named):
            result = method(*arguments, **named)  # so that the caches are left half changed
            if rng.random() < chance:
                raise error()
            return result

        monkeypatch.setattr(owner, name, faulty)

    sometimes(CpuRunner, "run", RuntimeError, 0.002)
    sometimes(Encoder, "_call_encoder", RuntimeError, 0.001)
    sometimes(Proposal, "add", IndexError, 0.001)
    sometimes(HostMemory, "zeros", MemoryError, 0.005)
    sometimes(HostMemory, "copy", RuntimeError, 0.002)


def draw_call(subject, rng):
    """A prompt that often begins as others do, and options that often reach the last position."""
    ids = subject.ids(44, rng.randrange(3))[: rng.randint(0, 44)] + subject.ids(rng.randint(1, 4))
    start = 1 if subject.eager.config.is_encoder_decoder else len(ids)
    new = rng.choice([49 - start, rng.randint(1, 49 - start)])
    options = {"max_new_tokens": new, "min_new_tokens": new, "num_beams": rng.choice([1, 1, 1, 2])}
    return ids, options | rng.choice([{}, {}, {"no_repeat_ngram_size": 2}])


@pytest.mark.usefixtures("speculating", "small_chunks")
@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_each_surviving_request_has_eager_modes_tokens(
    short_table, monkeypatch, seed
):
    subject, rng, budget = short_table, random.Random(seed), 250_000
    calls = [draw_call(subject, rng) for _ in range(25)]
    expected = [eager.tokens(subject.eager, ids, **options) for ids, options in calls]
    for module in (prefix_cache, prefix_reuse):
        monkeypatch.setattr(module, "BLOCK_TOKENS", 4)
    monkeypatch.setattr("runtime.core.request._LIKELY_OUTPUT", 4)  # so that caches must grow
    allocations = Allocations(monkeypatch)
    spied = [(Loop, "_preempt"), (Loop, "_recover"), (FastBatch, "draft")]
    happenings = [count_calls(monkeypatch, *place) for place in spied]
    loads = count_calls(monkeypatch, prefix_cache.PrefixCache, "load")
    inject_faults(monkeypatch, random.Random(seed))
    model = runtime.load(subject.bundle, "cpu", 1, cache_bytes=budget)

    def call(number):
        own, index = random.Random(f"{seed} {number}"), number % len(calls)
        ids, options = calls[index]
        try:
            if options["num_beams"] == 1 and own.random() < 0.25:  # a client that goes away
                stream = model.stream(ids, **options)
                for _ in range(own.randint(1, 5)):
                    next(stream, None)
                stream.close()
                return "cancelled"
            found = model.search([ids] * own.randint(1, 3), scored=own.random() < 0.5, **options)
        except runtime.TercetError as error:
            return "refused" if isinstance(error, runtime.InputError) else "failed"
        return "right" if all(x.token_ids == expected[index] for (x,) in found) else "wrong"

    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(call, range(100)))
    assert set(outcomes) <= {"right", "cancelled", "failed"}
    assert outcomes.count("right") > 30
    assert all([*happenings, loads])
    assert allocations.peak <= budget
    wait_until(lambda: model.scheduler.is_idle)


@pytest.mark.parametrize(
    ("settings", "system"),
    [
        ({}, "this"),
        ({}, "not Linux"),
        ({"layout": "standard"}, "this"),
        ({"precision": "int8"}, "this"),
    ],
)
def test_overwriting_a_loaded_bundle_changes_nothing(tiny, tmp_path, settings, system):
    """In a process of its own, since a mapped file that shrinks kills its reader."""
    script = """
import shutil, sys, runtime
from runtime.backends import private_weights
live, other, system = sys.argv[1:]
if system == "not Linux":
    private_weights._MAPPINGS /= "missing"
model, texts = runtime.load(live, threads=2), ["The ferry"] * 70
expected = model.search(texts[0], max_new_tokens=8)
shutil.copytree(other, live, dirs_exist_ok=True)
assert model.search(texts[0], max_new_tokens=8)[0].token_ids == expected[0].token_ids
open(live + "/weights.bin", "w").close()
assert model.search(texts, max_new_tokens=8)[-1][0].token_ids == expected[0].token_ids
"""
    settings = settings | ({"min_agreement": 0.1} if "precision" in settings else {})
    live, other = (tiny("t5-v1.1", seed, **settings).bundle for seed in (0, 1))
    command = [sys.executable, "-c", script, copy_of(live, tmp_path), other, system]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_bundle_that_changes_while_it_loads_is_refused(tiny, tmp_path, monkeypatch):
    live, other = copy_of(tiny("t5-v1.1").bundle, tmp_path), tiny("t5-v1.1", 1).bundle
    verify = Bundle.verify

    def verify_then_overwrite(bundle):
        verify(bundle)
        shutil.copy(other / "weights.bin", live)

    monkeypatch.setattr(Bundle, "verify", verify_then_overwrite)
    with pytest.raises(runtime.BundleError, match="changed while"):
        runtime.load(live)


@pytest.mark.parametrize("failure", ["closed", "in a processor", "in a pass"])
def test_closing_frees_the_weights_at_once_even_if_an_error_is_kept(tiny, monkeypatch, failure):
    model, started = runtime.load(tiny("t5-v1.1").bundle, "cpu", 2), threading.Event()
    session = weakref.ref(model.scheduler.backend._decoders[0])

    def processor(_, scores):
        started.set()
        return scores if failure == "closed" else 1 / 0

    if failure == "in a pass":
        monkeypatch.setattr(CpuRunner, "_outputs", lambda *_: started.set() or 1 / 0)
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(model.generate, "a", logits_processor=processor, **ENDLESS)
            assert started.wait(60)
            model.close()
        assert call.exception()
        assert session() is None
    finally:
        gc.enable()


def test_traffic_leaves_the_replicas_once_the_bulk_work_is_done(tiny, monkeypatch):
    subject, may_end = tiny("t5-v1.1"), threading.Event()
    model, begin = runtime.load(subject.bundle, "cpu", 2), Loop.run_round
    scheduler = model.scheduler
    monkeypatch.setattr(Loop, "run_round", lambda loop: may_end.wait(60) and begin(loop))
    with ThreadPoolExecutor(3) as pool, model:
        bulk = pool.submit(model.generate, ["a"] * 64, max_new_tokens=2)
        wait_until(lambda: not scheduler.is_idle)
        pool.submit(model.generate, "joins the replicas", **ENDLESS)
        wait_until(lambda: sum(x.unfinished for x in scheduler._replicas) == 65)
        may_end.set()
        bulk.result()
        wait_until(lambda: not scheduler._bulk)
        pool.submit(model.generate, "has all the cores", **ENDLESS)
        wait_until(lambda: scheduler._main.unfinished == 1)
