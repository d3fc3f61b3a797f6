"""TorchScript, the standard ONNX layout, and the traced route."""

import random
import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import runtime
from convert.errors import ParityError, UnsupportedError
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager, models, undescribed
from tests.support.files import copy_of, corrupt_weight, tercet
from tests.support.subject import Subject
from tests.test_decoding import draw_filters, likely_tokens

TORCHSCRIPT, STANDARD = {"format": "torchscript"}, {"layout": "standard"}
both = pytest.mark.parametrize("settings", [TORCHSCRIPT, STANDARD], ids=["torchscript", "standard"])


def load_module(subject):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(subject.bundle / "model.pt")


@both
@pytest.mark.parametrize("kind", models.KINDS)
def test_every_family_at_any_batch_size_and_length(tiny, kind, settings):
    subject = tiny(kind, **settings)
    inputs = [subject.ids(length) for length in (1, 300, 7, 2, 9)]
    subject.assert_matches(inputs, max_new_tokens=6)
    subject.assert_matches(inputs[2:], max_new_tokens=6, num_beams=3)
    target = subject.ids(201, seed=1)
    expected = eager.log_probs(subject.eager, inputs[2], target)
    assert subject.model.score(inputs[2], target) == pytest.approx(expected, abs=5e-4)


@both
@pytest.mark.parametrize("seed", range(10))
def test_every_option_goes_through_the_same_loop(tiny, settings, seed):
    subject, rng = tiny(["bart", "llama"][seed % 2], **settings), random.Random(seed)
    inputs = [subject.ids(rng.randint(1, 12), seed) for _ in range(3)]
    options = draw_filters(rng, likely_tokens(subject, inputs[0]))
    subject.assert_matches(inputs, max_new_tokens=12, num_beams=rng.choice([1, 3]), **options)
    sampling = {"do_sample": True, "seed": seed, "num_return_sequences": 3, "max_new_tokens": 8}
    fast = tiny(["bart", "llama"][seed % 2]).model
    assert subject.model.generate(inputs, **sampling) == fast.generate(inputs, **sampling)


@pytest.mark.parametrize("kind", ["t5", "m2m_100", "mistral", "gpt2"])
def test_the_module_is_called_like_the_model_and_returns_a_tuple(tiny, kind):
    subject = tiny(kind, **TORCHSCRIPT)
    module = load_module(subject)
    for batch, length in ((1, 1), (5, 300)):
        ids = torch.tensor([subject.ids(length, seed) for seed in range(batch)])
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        arguments["attention_mask"][1:, -9:] = 0
        if subject.eager.config.is_encoder_decoder:
            arguments["decoder_input_ids"] = ids[:, :7]
        found, by_name = module(*arguments.values()), module(**arguments)
        assert type(found) is tuple
        assert torch.equal(found[0], by_name[0])
        expected = subject.eager(**arguments).logits
        torch.testing.assert_close(found[0][:, :291], expected[:, :291], atol=5e-4, rtol=0)


@pytest.mark.parametrize("kind", ["t5", "m2m_100", "qwen2", "gpt2"])
def test_no_saved_graph_holds_a_device_or_a_copy_of_a_weight(tiny, kind):
    subject = tiny(kind, **TORCHSCRIPT)
    module = load_module(subject)
    for name in module._c._method_names():
        graph = str(module._c._get_method(name).inlined_graph)
        assert not re.search(
            r"Device = prim::Constant|Tensor = prim::Constant\[value=<Tensor>", graph
        )
    on_meta = module.to("meta")  # any tensor made on a fixed device would now be a mismatch
    ids = torch.ones(2, 3, dtype=torch.int64, device="meta")
    assert on_meta(*[ids] * (3 if subject.eager.config.is_encoder_decoder else 2))[0].is_meta
    stored = sum(tensor.numel() for tensor in module.buffers())
    assert stored < 1.1 * sum(tensor.numel() for tensor in subject.eager.parameters()) + 20_000


def test_tracing_warns_of_nothing(tiny, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert("t5", tiny("t5").source, tmp_path / "out", Settings(**TORCHSCRIPT))
    assert [str(warning.message) for warning in caught] == []


def test_a_torch_without_jit_gets_a_clear_message(tiny, tmp_path, monkeypatch):
    subject = tiny("t5", **TORCHSCRIPT)
    monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(runtime.TercetError, match=r"has no torch\.jit"):
        runtime.load(subject.bundle)
    with pytest.raises(runtime.TercetError, match="use --format onnx"):
        convert("t5", subject.source, tmp_path / "out", Settings(**TORCHSCRIPT))


def assert_standard(bundle, opset):
    for path in bundle.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, load_external_data=False)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize("kind", models.KINDS)
def test_standard_graphs_pass_the_checker_in_the_default_domain(tiny, kind):
    assert_standard(tiny(kind, **STANDARD).bundle, opset=17)


@pytest.mark.parametrize(
    ("graph", "weight", "named"),
    [
        ("encoder_model.onnx", "block.1.layer.1.DenseReluDense.wo", "encoder"),
        ("decoder_model.onnx", "block.1.layer.1.EncDecAttention.k", "decoder_init"),
    ],
)
def test_a_corrupted_standard_weight_fails_parity(tiny, tmp_path, graph, weight, named):
    subject = tiny("t5", **STANDARD)
    bundle = copy_of(subject.bundle, tmp_path)
    corrupt_weight(bundle, graph, weight)
    outcome = tercet("parity", bundle, "--source", subject.source)
    assert outcome.status == 1
    assert f"The {named} graph differs" in outcome.err


_REQUIRED = ["longt5-global", "bert2bert"]
_REFUSED = {
    "bigbird_pegasus": "block_sparse",
    "fsmt": "differs from eager mode",
    "led": "data-dependent",
    "nllb-moe": "data-dependent",
    "prophetnet": "tracing failed",
    "switch_transformers": "tracing failed",
}


def quick_if(names, quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize(
    "name", quick_if(sorted(undescribed.UNDESCRIBED.keys() - _REFUSED), _REQUIRED)
)
def test_the_traced_route(tmp_path, name):
    subject = Subject.converted(*undescribed.build(name, tmp_path / name))
    inputs = [subject.ids(length) for length in (1, 12, 300)]
    subject.assert_matches(inputs, max_new_tokens=12)
    subject.assert_matches(inputs, max_new_tokens=12, num_beams=2)
    target = subject.ids(80, seed=1)
    expected = eager.log_probs(subject.eager, inputs[1], target)
    assert subject.model.score(inputs[1], target) == pytest.approx(expected, abs=5e-4)
    assert_standard(subject.bundle, opset=18)
    values = sum(x.numel() for x in (*subject.eager.parameters(), *subject.eager.buffers()))
    assert (subject.bundle / "weights.bin").stat().st_size < 1.35 * 4 * values


@pytest.mark.parametrize("name", quick_if(_REFUSED, ["bigbird_pegasus", "nllb-moe"]))
def test_what_cannot_be_traced_is_refused_with_the_reason(tmp_path, name):
    with pytest.raises((UnsupportedError, ParityError), match=_REFUSED[name]):
        Subject.converted(*undescribed.build(name, tmp_path / name))


def test_the_traced_route_has_one_format(tmp_path):
    with pytest.raises(UnsupportedError, match="--layout standard"):
        Subject.converted(*undescribed.build("mvp", tmp_path / "mvp"), format="torchscript")


@pytest.mark.parametrize("mask", [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1]])
def test_the_fast_step_runs_by_its_documented_inputs_with_any_source_mask(tiny, mask):
    subject = tiny("t5-v1.1")
    ids, mask = np.array([subject.ids(len(mask))]), np.array([mask])
    encoder, init, step = (
        onnxruntime.InferenceSession(subject.bundle / f"{name}.onnx")
        for name in ("encoder", "decoder_init", "decoder_with_past")
    )
    (encoded,) = encoder.run(None, {"input_ids": ids, "attention_mask": mask})
    cached_tensors = init.run(None, {"encoder_hidden_states": encoded})
    inputs = {"source_mask": mask, "new_lengths": np.array([1])}
    for output, cached in zip(init.get_outputs(), cached_tensors, strict=True):
        inputs |= {output.name: cached, output.name.replace("cross", "past"): np.zeros_like(cached)}
    ranks = {"input_ids": 2, "position_ids": 2, "past_lengths": 1, "distances": 3, "scored": 1}
    inputs |= {name: np.zeros([1] * rank, np.int64) for name, rank in ranks.items()}
    (logits,) = step.run(["logits"], inputs)
    with torch.no_grad():
        expected = subject.eager(*map(torch.tensor, (ids, mask, [[0]]))).logits[0]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
