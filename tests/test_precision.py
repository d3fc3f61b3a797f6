"""Lower precisions, the layers that keep a higher one, and the quality gate."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from convert import families, pipeline
from convert.case import Case, request_for
from convert.checkpoint.opening import open_checkpoint
from convert.emit.onnx.float_matmul import float_matmul
from convert.emit.onnx.fused_ops import FusedOps
from convert.emit.onnx.graph import MICROSOFT, Graph
from convert.emit.onnx.quantized_matmul import StoredInt8
from convert.emit.onnx.weight_file import WeightFile
from convert.errors import ParityError, UnsupportedError
from convert.network.architecture import Weight
from convert.pipeline import convert
from convert.quantize.folding import fold
from convert.quantize.observed import ObservedOps
from convert.quantize.plan import Plan
from convert.quantize.rounding import Rounding
from convert.quantize.transforms import InputTransform
from convert.settings import Settings
from runtime.backends.device import Cpu
from tests.support import eager
from tests.support.files import tercet
from tests.support.subject import Subject

FAMILIES = ["t5-v1.1", "bart", "marian", "llama-biased", "qwen3", "gpt2"]
GATE = {"min_agreement": 0.5}  # a random model's best tokens are nearly tied


def mean_error(subject, ids=None):
    ids, target = ids or subject.ids(12), subject.ids(30, seed=1)
    expected = eager.log_probs(subject.eager, ids, target)
    return np.abs(np.subtract(subject.model.score(ids, target), expected)).mean()


def without_measuring(monkeypatch):
    monkeypatch.setattr(pipeline, "choose_plan", lambda _, precision, *rest: Plan(precision))


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    ("format", "precision", "allowed"),
    [
        ("onnx", "fp16", 0.005),
        ("onnx", "int8", 0.1),
        ("onnx", "int4", 0.5),
        ("torchscript", "fp16", 0.01),
        ("torchscript", "bf16", 0.06),
    ],
)
def test_each_precision_stays_close_to_eager(tiny, kind, format, precision, allowed):
    subject = tiny(kind, format=format, precision=precision, **GATE)
    assert 0 < mean_error(subject) < allowed
    assert len(subject.report.samples) == 3
    assert (
        len(
            subject.model.search(
                subject.ids(5), num_beams=3, num_return_sequences=3, max_new_tokens=5
            )
        )
        == 3
    )


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 300), st.sampled_from([4, 8]))
def test_rounding_errs_by_about_a_step(seed, outputs, inputs, bits):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed))
    weight[0] *= seed % 2  # a row of zeros has no range
    error = (Rounding(f"int{bits}").quantize(weight).dequantize() - weight).square().mean().sqrt()
    assert error <= 2 * weight.abs().max() / (2**bits - 1) * 0.6


@pytest.fixture
def overflowing_t5(build):
    """The feed-forward output, and so the residual stream, passes 65504."""
    model, tokenizer, folder = build("t5-v1.1")
    with torch.no_grad():
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(2e4)
        model.decoder.block[0].layer[2].DenseReluDense.wo.weight.mul_(2e4)
        model.decoder.block[1].layer[0].SelfAttention.o.weight.mul_(3e4)
    return model, tokenizer, folder


def test_t5_does_not_overflow_in_fp16(overflowing_t5):
    subject = Subject.converted(*overflowing_t5, format="torchscript", precision="fp16")
    assert mean_error(subject) < 0.02
    kept = subject.model.bundle.manifest.kept_precise
    assert kept["decoder.block.1.layer.0.SelfAttention.o"] == "fp32"
    assert "decoder.block.1.layer.0.SelfAttention.q" not in kept
    # The CPU provider hides overflow, so the ONNX bundle must keep the same layers.
    assert (
        Subject.converted(*overflowing_t5, precision="fp16").model.bundle.manifest.kept_precise
        == kept
    )


def test_the_gate_stops_naive_fp16(overflowing_t5, monkeypatch):
    without_measuring(monkeypatch)
    with pytest.raises(ParityError, match="KL divergence from fp32 is nan"):
        Subject.converted(*overflowing_t5, format="torchscript", precision="fp16")


@pytest.fixture
def outlier_t5(build):
    model, tokenizer, folder = build("t5-v1.1")
    with torch.no_grad():
        for block in (*model.encoder.block, *model.decoder.block):
            block.layer[-1].DenseReluDense.wi_1.weight[3] *= 1000
            block.layer[-1].DenseReluDense.wo.weight[:, 3] /= 1000
    return model, tokenizer, folder


@pytest.mark.parametrize(("precision", "allowed"), [("int8", 0.1), ("int4", 0.5)])
def test_an_outlier_channel_does_no_harm(outlier_t5, precision, allowed):
    assert mean_error(Subject.converted(*outlier_t5, precision=precision, **GATE)) < allowed


def test_what_all_rows_of_the_head_share_does_no_harm(build):
    """As in GPT-2, whose logits all lie near -100."""
    model, tokenizer, folder = build("llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight += 40 * model.lm_head.weight[0].clone()
    assert mean_error(Subject.converted(model, tokenizer, folder, precision="int8", **GATE)) < 0.1


def test_a_layer_that_no_conditioning_saves_stays_precise(build):
    model, tokenizer, folder = build("llama")
    with torch.no_grad():  # two large terms that all but cancel
        mlp = model.model.layers[1].mlp
        for layer in (mlp.gate_proj, mlp.up_proj):
            layer.weight[1] = layer.weight[0]
        mlp.up_proj.weight[1] *= -1
        mlp.down_proj.weight[:, :2] += 300 * mlp.down_proj.weight[:, 2:3].clone()
    subject = Subject.converted(model, tokenizer, folder, precision="int8", **GATE)
    assert mean_error(subject) < 0.1
    assert subject.model.bundle.manifest.kept_precise["model.layers.1.mlp.down_proj"] == "fp32"


def test_the_gate_stops_naive_int8_and_leaves_no_bundle(outlier_t5, monkeypatch, tmp_path):
    without_measuring(monkeypatch)
    model, _, folder = outlier_t5
    model.save_pretrained(folder)
    with pytest.raises(ParityError, match=r"KL divergence.*Try --precision fp32"):
        convert("t5", folder, tmp_path / "out", Settings(precision="int8"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen3"])
def test_an_int8_row_is_the_same_alone_and_among_256(tiny, kind):
    subject = tiny(kind, format="onnx", precision="int8", **GATE)
    inputs = [subject.ids(3 + seed % 30, seed) for seed in range(256)]
    together = subject.model.search(inputs, max_new_tokens=8)
    for ids, (best,) in list(zip(inputs, together, strict=True))[::16]:
        (alone,) = subject.model.search(ids, max_new_tokens=8)
        assert alone.token_ids == best.token_ids
        assert alone.score == pytest.approx(best.score, abs=0.05)


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen3"])
def test_an_int8_row_caches_the_same_bits_beside_any_others(tiny, kind):
    """On a real model, a change in the last bit grows until it changes a token."""
    subject = tiny(kind, precision="int8", min_agreement=0.1)

    def cached(*widths):
        """By a request that reads one token a step, beside others that read `widths`."""
        batch, chains = subject.model.scheduler.backend.open(), {}
        for seed, width in enumerate([1, *widths]):
            source = subject.ids(7 + seed, seed) * subject.eager.config.is_encoder_decoder
            request = request_for(Case(source, [3] * 120))
            chains[request] = request.tree.chain(subject.ids(12 * width, seed))[width - 1 :: width]
        batch.admit(list(chains))
        for step in range(12):
            batch.step({request: [nodes[step]] for request, nodes in chains.items()})
        return batch.tensors(next(iter(chains)))

    for widths in ([1, 1], [3], [9]):
        np.testing.assert_equal(cached(*widths), cached())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("t5", {"d_kv": 32}),
        ("t5-v1.1", {}),
        ("bart", {"activation_function": "relu"}),
        ("llama-biased", {}),
        ("gpt2", {}),
    ],
)
def test_folding_keeps_the_function(build, kind, changes):
    model, _, folder = build(kind, **changes)
    model.save_pretrained(folder)
    architecture, generator = families.describe(open_checkpoint(str(folder))), torch.Generator()
    roundings = {
        layer.name: Rounding(
            "int8",
            InputTransform(
                torch.rand(layer.weight.shape[1], generator=generator).mul(4).exp(),
                rotated=layer.weight.shape[1] % 32 == 0,
            ),
        )
        for stack in architecture.stacks
        for block in stack.layers
        for layer in (block.feed_forward.down, block.self_attention.output)
    }
    folded, plan = fold(architecture, Plan("int8", roundings=roundings))
    moved = [own for own in plan.roundings.values() if own.transform.smoothing is None]
    assert moved
    source, target = [5, 9, 4, 8, 7] * (architecture.encoder is not None), [3, 6, 10, 11]
    inputs = {"input_ids": torch.tensor([source or target])}
    if source:
        inputs["decoder_input_ids"] = torch.tensor([target])
    with torch.no_grad():
        found = ObservedOps().logits(folded, [Case(source, target)])
        torch.testing.assert_close(found, model(**inputs).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("inputs", [256, 200])
def test_4_bit_errors_cancel_on_inputs_that_were_not_seen(inputs):
    generator = torch.Generator().manual_seed(0)
    weight, directions, mixes, noise = (
        torch.randn(shape, generator=generator)
        for shape in [(64, inputs), (12, inputs), (600, 12), (600, inputs)]
    )
    seen, unseen = (mixes @ directions + noise).split(300)
    plain = Rounding.choices("int4", weight, seen)[0]
    before, after = (
        (own.matmul(unseen, weight) - unseen @ weight.T).square().mean()
        for own in (plain, plain.with_error_compensation(seen))
    )
    assert after < 0.6 * before


PRODUCTS = {
    "small": lambda channels, *rest: channels.integer_matmul(*rest, is_large=False)[0],
    "large": lambda channels, *rest: channels.integer_matmul(*rest, is_large=True)[0],
    "cuda": StoredInt8.matmul_as_blocks,
}


@pytest.mark.parametrize("provider", PRODUCTS)
@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 256), (2050, 35)])
def test_int8_products_do_not_saturate(tmp_path, provider, rectified, outputs, inputs):
    """Without VNNI, two products of full-range bytes overflow the 16 bits that sum them."""
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    weight[:2] = torch.tensor([[1.0], [-1.0]])
    channels = Rounding("int8").quantize(weight)
    with WeightFile(tmp_path / "weights.bin", int) as file:
        graph = Graph(file, 24)
        x = graph.input("x", np.float32, ["rows", inputs])
        stored = StoredInt8.write(file, "w", channels)
        y = PRODUCTS[provider](stored, graph, graph.op("Relu", x) if rectified else x)
        graph.output("y", y, np.float32, ["rows", outputs])
        graph.save(tmp_path / "product.onnx")
    session = Cpu(1).open(tmp_path / "product.onnx", "constants")
    for factors in ([1], [1, -1, 0, 1e-12, 1e9, 2, 3, 4, 5]):
        x = torch.tensor(factors)[:, None] * torch.ones(inputs)
        expected = (x.relu() if rectified else x).double() @ channels.dequantize().double().T
        (found,) = session.run(None, {"x": x.numpy()})
        assert (np.abs(found - expected.numpy()) <= 1e-3 * x[:, :1].abs().numpy()).all()


def test_the_user_sets_the_gate_and_the_manifest_records_it(tiny, tmp_path):
    source, samples = tiny("llama").source, tmp_path / "samples.txt"
    samples.write_text(
        "A private sentence about the ferry.\r\n\r\nAnd one more.\r\n", encoding="utf-8-sig"
    )
    command = (
        "convert",
        "llama",
        source,
        "-o",
        tmp_path / "out",
        "--precision",
        "int4",
        "--samples",
        samples,
    )
    failed = tercet(*command, "--max-kl", "1e-7")
    assert failed.status == 1
    assert "over the limit of 1e-07" in failed.err
    assert "The worst layers are model.layers." in failed.err
    passed = tercet(*command, "--max-kl", "3", "--min-agreement", "0.1")
    assert passed.status == 0
    assert "input  'A private sentence about the ferry.'" in passed.err
    manifest = (tmp_path / "out/tercet.json").read_text()
    assert json.loads(manifest)["parity"]["limits"] == {"max_kl": 3, "min_agreement": 0.1}
    assert "private" not in manifest
    assert (
        json.loads(manifest)["probe"]["target"] == tiny("llama").model.bundle.manifest.probe.target
    )
    assert json.loads(tercet("parity", tmp_path / "out", "--json").out)["limits"]["max_kl"] == 3


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"precision": "bf16"}, "--format torchscript"),
        ({"precision": "int8", "format": "torchscript"}, "--format onnx --layout fast"),
        ({"precision": "int4", "layout": "standard"}, "--format onnx --layout fast"),
        ({"format": "torchscript", "layout": "fast"}, "ONNX has both"),
    ],
)
def test_an_impossible_combination_names_what_can(tmp_path, settings, named):
    with pytest.raises(UnsupportedError, match=named):
        convert("t5", tmp_path, tmp_path / "out", Settings(**settings))


@pytest.mark.slow
@pytest.mark.real
def test_flan_t5_base_with_one_activation_scale_per_tensor_fails_the_gate(monkeypatch, tmp_path):
    def per_tensor(ops, x, layers):
        def matmul(layer):
            weight = layer.weight.load().T
            scales = weight.abs().amax(0) / 63  # 7 bits, so that no CPU saturates
            codes = ops.graph.weight(
                f"{layer.name}.codes", lambda: (weight / scales).round().char()
            )
            scale = ops.graph.weight(f"{layer.name}.scales", lambda: scales)
            return ops.graph.op("DynamicQuantizeMatMul", x, codes, scale, domain=MICROSOFT)

        return [matmul(layer) for layer in layers]

    without_measuring(monkeypatch)
    monkeypatch.setattr(FusedOps, "linears", per_tensor)
    with pytest.raises(ParityError, match="KL divergence"):
        convert("t5", "google/flan-t5-base", tmp_path / "out", Settings(precision="int8"))


def test_an_fp16_head_of_over_a_gibibyte_is_widened_only_as_it_loads(tmp_path, monkeypatch):
    head = Weight.of("head", torch.zeros(270_000, 1024, dtype=torch.float16))
    with WeightFile(tmp_path / "weights.bin", int) as file:
        graph = Graph(file, 24)
        x = graph.input("x", np.float32, [1, 1024])
        y = float_matmul(graph, x, head, "fp16", is_table=True, has_fp16=False)
        graph.output("y", y, np.float32, [1, 270_000])
        graph.save(tmp_path / "head.onnx")
    options = Cpu(1)._options("constants")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(Cpu, "_options", lambda *_: options)
    session = Cpu(1).open(tmp_path / "head.onnx")
    session.run(None, {"x": np.ones((1, 1024), np.float32)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert {event["args"]["op_name"] for event in events if event["cat"] == "Node"} == {"Gemm"}
    (tmp_path / "weights.bin").unlink()
