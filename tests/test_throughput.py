"""What keeps the cores busy on bulk work: replicas that share weights, and full batches."""

import sys

import pytest

import runtime
from runtime.backends.device import Device
from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.scheduler.loop import Loop
from tests.support import eager
from tests.support.spies import count_calls, wait_until


def parked_threads():
    def is_parked(frame):
        return frame and ("park_a_thread" in frame.f_code.co_qualname or is_parked(frame.f_back))

    return sum(bool(is_parked(frame)) for frame in sys._current_frames().values())


@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_replicas_run_on_the_sessions_that_the_model_has(tiny, monkeypatch, kind):
    subject = tiny(kind)
    inputs = [subject.ids(3 + seed, seed) for seed in range(6)]
    with runtime.load(subject.bundle, "cpu", 3) as model:
        loads = count_calls(monkeypatch, Device, "_load")
        loops = count_calls(monkeypatch, Loop, "run_round", id)
        found = model.search(inputs * 20, max_new_tokens=6)
    assert (len(set(loops)), loads) == (3, [])
    expected = [eager.tokens(subject.eager, ids, max_new_tokens=6) for ids in inputs]
    assert [best.token_ids for (best,) in found] == expected * 20
    assert parked_threads() == 0


def test_pools_are_parked_only_while_several_batches_run(tiny):
    subject = tiny("t5-v1.1")
    with runtime.load(subject.bundle, "cpu", 2) as model:
        backend = model.scheduler.backend
        for _ in range(3):
            with backend.own_core():
                assert parked_threads() == 0
                with backend.own_core():
                    wait_until(lambda: parked_threads() == 3)  # one for each graph
                    subject.assert_matches([subject.ids(40)], model, max_new_tokens=4)
                wait_until(lambda: parked_threads() == 0)


def test_a_block_joins_the_batch_before_the_last_has_ended(tiny, monkeypatch):
    subject = tiny("t5-v1.1")
    blocks = [[subject.ids(3 + block, seed) for seed in range(4)] for block in range(3)]
    blocks[1].insert(2, [10**6])
    options, step = {"min_new_tokens": 9, "max_new_tokens": 9}, Loop.run_round
    with runtime.load(subject.bundle, "cpu", 1) as model:
        submitted = count_calls(monkeypatch, model.scheduler._main, "submit")
        monkeypatch.setattr(
            Loop, "run_round", lambda loop: wait_until(lambda: len(submitted) > 1) or step(loop)
        )
        rows = count_calls(monkeypatch, CpuRunner, "run", lambda _, feeds, *rest: len(feeds))
        found = list(model.search_blocks(iter(blocks), **options))
    assert max(rows) == 8
    assert isinstance(found[1].pop(2), runtime.InputError)
    del blocks[1][2]
    expected = [[eager.tokens(subject.eager, ids, **options) for ids in x] for x in blocks]
    assert [[best.token_ids for (best,) in block] for block in found] == expected


def test_leaving_the_blocks_stops_their_work(tiny):
    subject = tiny("t5-v1.1")
    endless = {"min_new_tokens": 60_000, "max_new_tokens": 60_000}
    with runtime.load(subject.bundle, "cpu", 1) as model:
        results = model.search_blocks([[], ["a"]], **endless)
        assert next(results) == []
        assert not model.scheduler.is_idle
        results.close()
        wait_until(lambda: model.scheduler.is_idle)


def test_int4_requests_share_their_passes(tiny, monkeypatch):
    subject = tiny("qwen2", precision="int4", min_agreement=0.1)
    inputs = [subject.ids(12, seed) for seed in range(8)]
    alone = [subject.model.score(ids[:9], ids[9:]) for ids in inputs]
    rows = count_calls(monkeypatch, CpuRunner, "run", lambda _, feeds, *rest: len(feeds))
    together = subject.model.score([ids[:9] for ids in inputs], [ids[9:] for ids in inputs])
    assert rows == [8]
    assert together == [pytest.approx(scores, abs=0.1) for scores in alone]
