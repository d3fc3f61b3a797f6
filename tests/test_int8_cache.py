"""The int8 KV cache of int8 and int4 bundles."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import runtime
from convert.case import Case, request_for
from convert.errors import ParityError, UnsupportedError
from runtime.backends.fast.cpu_runner import CpuRunner
from tests.support.spies import Allocations, count_calls
from tests.support.subject import Subject

INT8 = {"precision": "int8", "min_agreement": 0.1}


def logits_in_passes(subject, cases, width):
    """After each token of the first case's target, with every case taking `width` a pass."""
    batch, requests = subject.model.scheduler.backend.open(), [request_for(x) for x in cases]
    batch.admit(requests)
    chains = {x: x.tree.chain(case.target) for x, case in zip(requests, cases, strict=True)}
    found = []
    for start in range(0, len(cases[0].target), width):
        scores = batch.step({x: nodes[start : start + width] for x, nodes in chains.items()})
        found += [row.logits().copy() for row in scores[requests[0]]]
    return np.stack(found)


def cases_for(subject, *source_lengths):
    has_encoder = subject.eager.config.is_encoder_decoder
    return [Case(subject.ids(n) * has_encoder, subject.ids(24, n)) for n in source_lengths]


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart", "qwen2", "qwen3", "gpt2"])
def test_passes_of_every_width_follow_eager_mode(tiny, kind):
    subject = tiny(kind, **INT8)
    assert subject.model.bundle.manifest.network.self_cache.dtype == "int8"
    (source, target, _), _ = cases = cases_for(subject, 11, 19)
    inputs = {"decoder_input_ids": torch.tensor([target])} if source else {}
    with torch.no_grad():
        expected = subject.eager(torch.tensor([source or target]), **inputs).logits[0].numpy()
    for width in (1, 3, 4, 6, 8, 12, 24):
        error = logits_in_passes(subject, cases, width) - expected
        assert np.abs(error).mean() < 0.1 * expected.std()


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen3"])
def test_narrow_passes_give_the_same_bits_at_every_width(tiny, kind):
    """Prompt lookup and the sharing of passes both rest on this."""
    subject = tiny(kind, **INT8)
    cases = cases_for(subject, 11, 19, 30)
    alone = logits_in_passes(subject, cases[:1], 1)
    for width in (1, 2, 4, 6, 8):
        np.testing.assert_array_equal(logits_in_passes(subject, cases, width), alone)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("kind", ["qwen2", "t5-v1.1"])
def test_prompt_lookup_saves_steps_and_changes_no_token(tiny, monkeypatch, kind, precision):
    subject = tiny(kind, **INT8 | {"precision": precision})
    passes = count_calls(monkeypatch, CpuRunner, "run")
    others = [token for token in range(subject.eager.config.vocab_size) if token not in (7, 8)]
    options, ids = {"max_new_tokens": 60, "suppress_tokens": others}, subject.ids(6)
    (copied,) = subject.model.search(ids, **options)
    assert len(passes) < 45
    (plain,) = subject.model.search(ids, logits_processor=lambda _, scores: scores, **options)
    assert copied.token_ids == plain.token_ids
    assert precision == "int4" or copied.score == pytest.approx(plain.score, abs=1e-4)


def test_it_takes_a_quarter_of_the_memory(tiny, monkeypatch):
    peaks, allocations = [], Allocations(monkeypatch)
    for subject in (tiny("qwen2", **INT8), tiny("qwen2", **INT8, kv_cache="fp32")):
        before = allocations.peak = allocations.live
        with runtime.load(subject.bundle, "cpu", 1, prefix_cache=False) as model:
            model.generate(subject.ids(40), max_new_tokens=4)
            peaks.append(allocations.peak - before)
    assert 4 * peaks[0] == peaks[1] > 0


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen2"])
def test_an_fp32_cache_keeps_an_int8_row_the_same_in_any_batch(tiny, kind):
    subject = tiny(kind, **INT8, kv_cache="fp32")
    cases = cases_for(subject, 11, 12, 50)
    for width in (1, 3):
        alone = logits_in_passes(subject, cases[:1], width)
        np.testing.assert_array_equal(logits_in_passes(subject, cases, width), alone)


def test_a_cache_that_would_lose_too_much_stays_in_fp32(build):
    model, tokenizer, folder = build("gpt2")
    width = model.config.n_embd
    with torch.no_grad():  # it changes no probability, but leaves the keys a few levels of a byte
        for block in model.transformer.h:
            block.attn.c_attn.bias[width : 2 * width] += 300
    subject = Subject.converted(model, tokenizer, folder, **INT8)
    assert subject.model.bundle.manifest.network.self_cache.dtype == "float32"
    with pytest.raises(ParityError, match="--kv-cache fp32"):
        Subject.converted(model, tokenizer, folder, **INT8, kv_cache="int8", max_kl=0.004)


def test_cross_attention_alone_is_rounded_if_self_attention_cannot_be(build):
    model, tokenizer, folder = build("bart")
    with torch.no_grad():
        for layer in model.model.decoder.layers:
            layer.self_attn.k_proj.bias += 3000
    subject = Subject.converted(model, tokenizer, folder, **INT8)
    assert [x.dtype for x in subject.model.bundle.manifest.network.caches] == ["float32", "int8"]
    calls = [(subject.ids(5 + beams), beams) for beams in (1, 3, 9, 1, 8, 2)]

    def search(call):
        return subject.model.search(call[0], num_beams=call[1], max_new_tokens=12)[0]

    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(search, calls))
    for found, alone in zip(together, map(search, calls), strict=True):
        assert found.token_ids == alone.token_ids
        assert found.score == pytest.approx(alone.score, abs=1e-5)


@pytest.mark.parametrize(("kind", "precision"), [("t5-odd-heads", "int8"), ("qwen2", "fp32")])
def test_it_is_refused_where_it_cannot_be_had(tiny, kind, precision):
    with pytest.raises(UnsupportedError, match="An int8 KV cache needs"):
        tiny(kind, precision=precision, kv_cache="int8")
