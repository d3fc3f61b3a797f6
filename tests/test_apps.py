"""Sharing a model among threads, tasks and processes."""

import asyncio
import gc
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvicorn

import runtime
from convert.pipeline import convert
from runtime import shortcut
from runtime.backends.fast.batch import FastBatch
from runtime.bundle.folder import Bundle
from runtime.core import limits
from runtime.loading import load_unverified
from tests.support.emulated_gpu import EmulatedGpu, load_on
from tests.support.files import copy_of
from tests.support.spies import wait_until

pytestmark = pytest.mark.usefixtures("speculating")

ENDLESS = {"min_new_tokens": 60_000, "max_new_tokens": 60_000}


def mixed_call(model, subject, seed):
    rng = random.Random(seed)
    ids, length = subject.ids(rng.randint(1, 30), seed), {"max_new_tokens": rng.randint(1, 12)}
    return rng.choice(
        [
            lambda: model.generate(ids, **length),
            lambda: model.generate([ids, ids[:1]], num_beams=rng.randint(2, 4), **length),
            lambda: model.generate(ids, do_sample=True, seed=seed, top_p=0.9, **length),
            lambda: "".join(model.stream(ids, repetition_penalty=1.5, **length)),
            lambda: model.score(ids, ids),
        ]
    )()


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one == (
            pytest.approx(other, abs=1e-3) if other and isinstance(other[0], float) else other
        )


def is_idle(model):
    return model.scheduler.is_idle


@pytest.mark.parametrize(
    ("kind", "settings", "calls"),
    [("t5-v1.1", {}, 2000), ("qwen2", {}, 400), ("bart", {"layout": "standard"}, 200)],
)
def test_16_threads_get_their_single_threaded_answers(tiny, kind, settings, calls):
    subject = tiny(kind, **settings)
    expected = [mixed_call(subject.model, subject, seed) for seed in range(calls)]
    with ThreadPoolExecutor(16) as pool:
        assert_same(
            pool.map(lambda seed: mixed_call(subject.model, subject, seed), range(calls)), expected
        )


def test_an_ensemble_and_its_members_can_be_used_at_once(tiny):
    subject = tiny("bart")
    models = [runtime.Ensemble([subject.model, tiny("gpt2").model]), subject.model]
    expected = [mixed_call(models[seed % 2], subject, seed) for seed in range(200)]
    with ThreadPoolExecutor(16) as pool:
        assert_same(
            pool.map(lambda seed: mixed_call(models[seed % 2], subject, seed), range(200)), expected
        )


def test_concurrent_tasks_share_steps_and_a_bad_one_fails_alone(tiny, monkeypatch):
    subject, widths, step = tiny("t5-v1.1"), [], FastBatch.step
    model, inputs = subject.model, [subject.ids(5, seed) for seed in range(8)]
    options = {"min_new_tokens": 200, "max_new_tokens": 200}
    expected = model.generate(inputs, **options)
    monkeypatch.setattr(
        FastBatch, "step", lambda batch, asks: widths.append(len(asks)) or step(batch, asks)
    )

    async def streamed(ids):
        return "".join([piece async for piece in model.astream(ids, **options)])

    async def main():
        good = [model.agenerate(ids, **options) for ids in inputs[:4]] + [
            *map(streamed, inputs[4:])
        ]
        bad = [model.agenerate("a", logits_processor=lambda *_: 1 / 0), model.agenerate([9999])]
        return await asyncio.gather(*good, *bad, return_exceptions=True)

    *found, raised, refused = asyncio.run(main())
    assert found == expected
    assert (type(raised), type(refused)) == (ZeroDivisionError, runtime.InputError)
    assert max(widths) > 1


@pytest.mark.parametrize("device", ["cpu", "emulated gpu"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen2"])
def test_an_input_whose_values_overflow_spoils_no_other(tiny, tmp_path, kind, device):
    subject, poisoned = tiny(kind), 170
    bundle = Bundle.open(copy_of(subject.bundle, tmp_path))
    table = bundle.manifest.embeddings
    rows = np.memmap(bundle.file(table.file), np.float32, "r+", table.offset, (171, table.width))
    rows[poisoned] = np.nan
    rows.flush()
    model = (
        load_unverified(bundle, "cpu") if device == "cpu" else load_on(EmulatedGpu(), bundle.folder)
    )
    good, options = (
        [subject.ids(3), subject.ids(2)],
        {"max_new_tokens": 6, "suppress_tokens": [poisoned]},
    )
    *_, failed = model.search_each([*good, [*subject.ids(7), poisoned]], **options)
    assert "not finite" in str(failed)
    subject.assert_matches([*good, subject.ids(4)], model, **options)


@pytest.fixture
def stepping_threads(tiny, monkeypatch):
    tiny("t5-v1.1")  # converting it takes steps too
    threads, step = set(), FastBatch.step
    monkeypatch.setattr(
        FastBatch, "step", lambda *arguments: threads.add(threading.get_ident()) or step(*arguments)
    )
    return threads


@pytest.mark.parametrize(("threads", "beams"), [(1, 1), (2, 1), (3, 4)])
def test_bulk_work_gives_each_core_a_batch_and_keeps_its_order(
    tiny, stepping_threads, threads, beams
):
    subject = tiny("t5-v1.1")
    inputs = [subject.ids(1 + seed % 17, seed) for seed in range(100 // beams)]
    with runtime.load(subject.bundle, "cpu", threads) as model:
        subject.assert_matches(inputs, model, max_new_tokens=5, num_beams=beams)
    assert len(stepping_threads) == threads


def test_calls_during_bulk_work_use_no_more_threads(tiny, stepping_threads):
    subject = tiny("t5-v1.1")
    with runtime.load(subject.bundle, "cpu", 2) as model, ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, ["a"] * 80, **ENDLESS)
        wait_until(lambda: len(stepping_threads) == 2)
        subject.assert_matches([subject.ids(5)], model, max_new_tokens=5)
        assert len(stepping_threads) == 2
        model.close()


@pytest.mark.parametrize("replaced", [True, False])
def test_bulk_work_keeps_the_model_that_was_loaded(tiny, tmp_path, replaced):
    subject, bundle = tiny("t5-v1.1"), copy_of(tiny("t5-v1.1").bundle, tmp_path)
    with runtime.load(bundle, "cpu", 2) as model:
        shutil.rmtree(bundle)
        if replaced:
            shutil.copytree(tiny("t5-v1.1", seed=1).bundle, bundle)
        subject.assert_matches(
            [subject.ids(5, seed) for seed in range(64)], model, max_new_tokens=3
        )


def test_a_callers_processor_runs_on_one_thread(tiny, stepping_threads):
    with runtime.load(tiny("t5-v1.1").bundle, "cpu", 2) as model:
        model.generate(["a"] * 100, max_new_tokens=2, logits_processor=lambda _, scores: scores)
    assert len(stepping_threads) == 1


def test_an_abandoned_stream_frees_its_work(tiny):
    model = runtime.load(tiny("t5-v1.1").bundle)
    stream = model.stream("a", **ENDLESS)
    next(stream)
    assert not is_idle(model)
    del stream
    wait_until(lambda: is_idle(model))


def test_a_cancelled_task_frees_its_work(tiny):
    model = runtime.load(tiny("t5-v1.1").bundle)

    async def consume():
        async for _ in model.astream("a", **ENDLESS):
            pass

    async def main():
        tasks = [
            asyncio.create_task(x) for x in (model.agenerate(["a"] * 300, **ENDLESS), consume())
        ]
        while is_idle(model):
            await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    wait_until(lambda: is_idle(model))


def test_ctrl_c_frees_its_work(tiny):
    subject = tiny("t5-v1.1")
    model = runtime.load(subject.bundle)

    def interrupt(ids, scores):
        if ids.shape[1] == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate("a", logits_processor=interrupt, **ENDLESS)
    wait_until(lambda: is_idle(model))
    subject.assert_matches([subject.ids(5)], model, max_new_tokens=5)


def test_a_short_call_is_not_held_up_by_a_long_list(tiny):
    model = runtime.load(tiny("t5-v1.1").bundle)
    with ThreadPoolExecutor(1) as pool:
        bulk = pool.submit(model.generate, ["a"] * 20_000, min_new_tokens=30, max_new_tokens=30)
        wait_until(lambda: not is_idle(model))
        model.generate("b", max_new_tokens=2)
        assert not bulk.done()
        model.close()
        with pytest.raises(runtime.TercetError, match="closed"):
            bulk.result()


@pytest.mark.parametrize("close", [True, False])
def test_closing_or_dropping_a_model_releases_it(tiny, close):
    bundle, threads = tiny("t5").bundle, set(threading.enumerate())
    model = runtime.load(bundle)
    model.generate("a", max_new_tokens=2)
    wait_until(lambda model=model: is_idle(model))
    backend = weakref.ref(model.scheduler.backend)
    if close:
        with model:
            pass
        with pytest.raises(runtime.TercetError, match="closed"):
            model.generate("a")
    else:
        del model
    wait_until(
        lambda: (
            gc.collect() is not None and backend() is None and set(threading.enumerate()) <= threads
        )
    )


def test_the_cache_behind_generate_is_bounded_and_notices_a_new_bundle(tiny, tmp_path, monkeypatch):
    first, second = tiny("t5-v1.1"), tiny("t5-v1.1", seed=1)
    loads = []
    monkeypatch.setattr(shortcut, "load", lambda *x, **_: loads.append(x[0]) or runtime.load(*x))
    bundle = copy_of(first.bundle, tmp_path)
    for _ in range(2):
        assert runtime.generate(bundle, "a", max_new_tokens=6) == first.model.generate(
            "a", max_new_tokens=6
        )
    assert len(loads) == 1
    convert("t5", second.source, bundle, force=True)
    assert runtime.generate(bundle, "a", max_new_tokens=6) == second.model.generate(
        "a", max_new_tokens=6
    )
    for index in range(shortcut.KEPT_MODELS):
        runtime.generate(copy_of(first.bundle, tmp_path / str(index)), "a", max_new_tokens=1)
    runtime.generate(bundle, "a", max_new_tokens=1)
    assert loads.count(bundle) == 3


def test_loading_one_model_does_not_hold_up_the_others(tiny, tmp_path, monkeypatch):
    loaded, other = tiny("t5").bundle, copy_of(tiny("gpt2").bundle, tmp_path)
    expected = runtime.generate(loaded, "a", max_new_tokens=3)
    loads, may_finish = [], threading.Event()

    def slow_load(*arguments, **_):
        loads.append(arguments)
        assert may_finish.wait(60)
        return runtime.load(*arguments)

    monkeypatch.setattr(shortcut, "load", slow_load)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(runtime.generate, other, "a", max_new_tokens=3) for _ in range(2)]
        wait_until(lambda: loads)
        assert runtime.generate(loaded, "a", max_new_tokens=3) == expected
        may_finish.set()
    assert (waiting[0].result(), len(loads)) == (waiting[1].result(), 1)


def test_calls_go_on_after_the_main_thread_returns(tiny):
    script = """
import atexit, sys, threading, runtime
atexit.register(lambda: used.generate("a", max_new_tokens=1))  # which must not hang
used, unused = runtime.load(sys.argv[1]), runtime.load(sys.argv[1])
used.generate("a", max_new_tokens=1)
def serve():
    threading.main_thread().join()
    print(*(len(model.search("a", max_new_tokens=1)) for model in (used, unused)))
threading.Thread(target=serve).start()
"""
    command = [sys.executable, "-c", script, tiny("gpt2").bundle]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1 1\n")


def test_too_much_queued_work_is_refused(tiny, monkeypatch):
    model = runtime.load(tiny("t5").bundle)
    monkeypatch.setattr(limits, "MAX_QUEUED_INPUTS", 200)
    with pytest.raises(runtime.InputError, match="201 inputs exceed"):
        model.generate(["a"] * 201)
    with ThreadPoolExecutor(1) as pool, model:
        pool.submit(model.generate, ["a"] * 200, **ENDLESS)
        wait_until(lambda: not is_idle(model))
        with pytest.raises(runtime.InputError, match="would be waiting"):
            model.generate(["a"] * 200)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("settings", [{}, {"format": "torchscript"}], ids=["onnx", "torchscript"])
def test_after_a_fork_it_works_or_fails_clearly(tiny, settings):
    script = """
import gc, os, sys, runtime
bundle, options = sys.argv[1], {"max_new_tokens": 30, "num_beams": 8}
model, texts = runtime.load(bundle, threads=2), ["the road " * 100] * 8
expected = model.generate(texts, **options)
assert runtime.generate(bundle, texts, threads=2, **options) == expected
if os.fork():
    sys.exit(os.wait()[1] or model.generate(texts, **options) != expected)
try:
    model.generate("a")
except runtime.TercetError as error:
    print(error)
model.close()
del model
gc.collect()
assert runtime.generate(bundle, texts, threads=2, **options) == expected
"""
    run = subprocess.run(
        [sys.executable, "-c", script, tiny("t5", **settings).bundle],
        env={name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert run.returncode == 0, run.stderr
    assert "loaded before a fork" in run.stdout


def test_the_example_service(tiny, monkeypatch):
    from examples.service import app

    subject = tiny("t5-v1.1")
    monkeypatch.setenv("TERCET_BUNDLE", str(subject.bundle))
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()

    def post(path, **query):
        address = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        request = urllib.request.Request(
            address, json.dumps(query).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()

    try:
        wait_until(lambda: server.started)
        expected = subject.model.generate("火星 road", max_new_tokens=20)
        assert json.loads(post("/generate", text="火星 road", max_new_tokens=20)) == {
            "text": expected
        }
        assert post("/stream", text="火星 road", max_new_tokens=20) == expected
        for path in ("/generate", "/stream"):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post(path, text="road " * 9000)
    finally:
        server.should_exit = True
        thread.join()
