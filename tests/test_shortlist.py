"""The 8-bit head proves which tokens are best, or the full head is asked."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from convert.emit.onnx.graph import Graph
from convert.emit.onnx.lm_head import top_by_groups
from convert.emit.onnx.weight_file import WeightFile
from convert.quantize.bounded_head import bound_head
from convert.quantize.rounding import fit_int4_head
from runtime.backends.device import Cpu
from runtime.backends.fast import cpu_runner
from runtime.backends.fast.cpu_runner import CpuRunner
from tests.support import eager
from tests.test_decoding import draw_filters, likely_tokens


@pytest.fixture(params=["t5-v1.1", "marian", "gpt2"])
def subject(request, tiny):
    subject = tiny(request.param)
    vars(subject).pop("model", None)  # a fresh one has no misses held against it
    return subject


@pytest.fixture
def runs(monkeypatch):
    """For each run of the exact model: whether it was shortlisted, and its outputs."""
    seen, run = [], CpuRunner._run

    def recording(runner, feeds, rows, shortlist, is_only_pass):
        outputs = run(runner, feeds, rows, shortlist, is_only_pass)
        if len(outputs) > 4:
            seen.append((shortlist, [output.copy() for output in outputs]))
        return outputs

    monkeypatch.setattr(CpuRunner, "_run", recording)
    return seen


def eager_tokens(subject, ids, **options):
    return eager.generate(subject.eager, ids, **options)[0][0][0]


def unscored_tokens(subject, inputs, **options):
    return [best.token_ids for (best,) in subject.model.search(inputs, scored=False, **options)]


@given(st.integers(0, 999), st.integers(2, 90), st.sampled_from([0, 1, 50]))
def test_the_bound_holds_for_any_head(seed, width, offset):
    generator = torch.Generator().manual_seed(seed)

    def heavy_tailed(*shape):
        return torch.randn(shape, generator=generator) ** 3

    head = heavy_tailed(70, width) * heavy_tailed(width) + offset * heavy_tailed(width)
    bounded = bound_head(head)
    rounded = bounded.rows.dequantize().double()
    # The worst inputs point along a token's own rounding error.
    errors = (head - bounded.centre).double() @ bounded.mixing.double().inverse().T - rounded
    x = errors / errors.norm(dim=1, keepdim=True).clamp(min=1e-30) * bounded.input_length
    residues = rounded / rounded.norm(dim=1, keepdim=True).clamp(min=1e-30) * bounded.residue_length
    ceilings = ((x - residues) * rounded).sum(1) + bounded.slack
    assert ((x * (rounded + errors)).sum(1) <= ceilings).all()


def test_no_unlisted_token_passes_the_ceiling(subject, runs):
    inputs = [subject.ids(5, seed) for seed in range(12)]  # too many to be drafted
    options = {"min_new_tokens": 10, "max_new_tokens": 10}
    unscored_tokens(subject, inputs, **options)
    listed = [outputs[4:] for shortlist, outputs in runs if shortlist]
    runs.clear()
    subject.model.search(inputs, **options)
    assert not any(shortlist for shortlist, _ in runs)
    assert len(listed) >= 9
    for (ids, values, ceilings), (_, outputs) in zip(listed[::-1], runs[::-1], strict=False):
        logits = outputs[3]
        assert values == pytest.approx(np.take_along_axis(logits, ids, 1), abs=1e-4)
        np.put_along_axis(logits, ids, -np.inf, 1)
        assert (logits <= ceilings).all()


@pytest.mark.parametrize("seed", range(8))
def test_shortlisted_decoding_gives_eager_modes_tokens(subject, seed):
    rng = random.Random(seed)
    inputs = [subject.ids(rng.randint(1, 12), index) for index in range(rng.choice([1, 10]))]
    options = draw_filters(rng, likely_tokens(subject, inputs[0])) | {"max_new_tokens": 16}
    expected = [eager_tokens(subject, ids, **options) for ids in inputs]
    assert unscored_tokens(subject, inputs, **options) == expected


def test_a_row_that_needs_other_tokens_gets_them_and_shortlists_pause(subject, runs):
    inputs = [subject.ids(4, seed) for seed in range(10)]
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "no_repeat_ngram_size": 1}
    options["suppress_tokens"] = list(range(30, subject.eager.config.vocab_size))
    expected = [eager_tokens(subject, ids, **options) for ids in inputs]
    assert unscored_tokens(subject, inputs, **options) == expected
    assert 0 < sum(shortlist for shortlist, _ in runs) < 10


def test_a_shortlist_that_proves_nothing_is_not_believed(subject, monkeypatch):
    run = CpuRunner._run

    def spoiled(runner, feeds, rows, shortlist, is_only_pass):
        outputs = run(runner, feeds, rows, shortlist, is_only_pass)
        if shortlist:
            outputs[4][:], outputs[6][:] = 5, np.inf
        return outputs

    monkeypatch.setattr(CpuRunner, "_run", spoiled)
    monkeypatch.setattr(cpu_runner, "_COST_OF_A_MISS", 0)
    inputs = [subject.ids(4, seed) for seed in range(3)]
    expected = [eager_tokens(subject, ids, max_new_tokens=12) for ids in inputs]
    assert unscored_tokens(subject, inputs, max_new_tokens=12) == expected


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "marian", "llama-yarn"])
def test_a_quantized_head_chooses_alike_by_every_route(tiny, runs, kind, precision):
    """One row goes by a 4-bit copy of the head, and many by the head itself."""
    subject = tiny(kind, precision=precision, min_agreement=0.3)
    inputs, options = [subject.ids(6, seed) for seed in range(8)], {"max_new_tokens": 12}
    for asked in ([inputs], [[ids] for ids in inputs]):
        scored = [subject.model.search(part, **options) for part in asked]
        runs.clear()
        for part, expected in zip(asked, scored, strict=True):
            found = unscored_tokens(subject, part, **options)
            assert found == [best.token_ids for (best,) in expected]
        assert sum(shortlist for shortlist, _ in runs) > len(runs) / 2


def test_a_4_bit_logit_errs_by_the_stated_deviation():
    generator = torch.Generator().manual_seed(0)
    head, x = torch.randn(2000, 256, generator=generator), torch.randn(50, 256, generator=generator)
    x[:, 3] *= 40
    rounding = fit_int4_head(head, x)
    deviations = (x * rounding.errors(head)).norm(dim=1, keepdim=True)
    errors = (rounding.matmul(x, head) - x @ head.T) / deviations
    assert 0.3 < errors.std() < 1
    assert errors.abs().max() < 5


@pytest.mark.parametrize("vocab_size", [32128, 50257, 58101, 640])
def test_the_best_of_the_best_groups_are_the_best_of_all(tmp_path, vocab_size):
    with WeightFile(tmp_path / "weights.bin", int) as file:
        graph = Graph(file, 24)
        found = top_by_groups(
            graph, graph.input("x", np.float32, ["rows", vocab_size]), 33, vocab_size
        )
        for name, value, kind in zip(("values", "ids"), found, (np.float32, np.int64), strict=True):
            graph.output(name, value, kind, ["rows", 33])
        graph.save(tmp_path / "top.onnx")
    x = np.random.default_rng(0).permuted(
        np.tile(np.arange(vocab_size, dtype=np.float32), (3, 1)), axis=1
    )
    x[0].sort()  # the best are all in one group or two
    values, ids = Cpu(1).open(tmp_path / "top.onnx").run(None, {"x": x})
    np.testing.assert_equal(ids, np.argsort(-x)[:, :33])
    np.testing.assert_equal(values, np.take_along_axis(x, ids, 1))
