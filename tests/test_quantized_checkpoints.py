"""GPTQ and AWQ checkpoints."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import runtime
from convert.case import Case, request_for
from convert.checkpoint.opening import open_checkpoint
from convert.checkpoint.quantization_settings import read_quantization
from convert.errors import CheckpointError, UnsupportedError
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager
from tests.support.files import copy_of, edit_json
from tests.support.quantized import save_quantized
from tests.support.subject import Subject

REAL = Path(__file__).parent / "data/quantized"
SIZES = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 400}


def bundle_logits(bundle, ids, device="cpu"):
    with runtime.load(bundle, device) as model:
        batch, request = model.scheduler.backend.open(), request_for(Case([], ids))
        batch.admit([request])
        return np.stack(
            [x.logits() for x in batch.step({request: request.tree.chain(ids)})[request]]
        )


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def requantize(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize("name", ["gptq-v1-actorder", "gptq-v2-asym", "awq"])
@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 0.002), (None, 0.04)])
def test_real_tools_checkpoints_give_their_own_kernels_logits(tmp_path, name, precision, allowed):
    """As stored, the fast kernels round their inputs to 8 bits. A misread format is off by 0.8."""
    bundle, _ = convert("llama", REAL / name, tmp_path / "out", Settings(precision=precision))
    expected = np.load(REAL / name / "expected.npz")
    for ids, logits in zip(expected["input_ids"], expected["logits"], strict=True):
        assert distance(bundle_logits(bundle, ids.tolist()), logits.astype(np.float32)) < allowed
    nodes = onnx.load(bundle / "decoder_with_past.onnx", load_external_data=False).graph.node
    products = [node for node in nodes if node.op_type == "MatMulNBits"]
    assert len(products) == (0 if precision else 8)
    assert all(len(node.input) <= 4 for node in products)  # g_idx would force the slow path


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "gptq", "sym": True},
        {"format": "gptq", "act_order": True},
        {"format": "gptqmodel", "act_order": True, "group_size": 16},
        {"format": "gptqmodel", "bits": 8, "group_size": 64},
        {"format": "gptq_v2", "group_size": -1},
        {"format": "gptq_v2", "group_size": 24, "act_order": True},
        {"format": "gptq_v2", "group_size": 8, "bits": 8},
        {"format": "gptq_v2", "group_size": 128},
        {"format": "awq"},
        {"format": "awq", "bits": 8, "group_size": 48},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_packing_is_read_exactly_and_kept(build, settings):
    model, tokenizer, folder = build("qwen2", **SIZES)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.mul_(0.3 if "proj.weight" in name else 1)
    save_quantized(model, folder, **settings)
    for name, stored in open_checkpoint(str(folder)).tensors.items():
        if stored.blocks is not None:
            assert torch.equal(stored.read(), model.get_parameter(name))
            assert torch.equal(stored.blocks().dequantize(), model.get_parameter(name))
    subject = Subject.converted(model, tokenizer, folder, save=False)
    ids = subject.ids(20)
    assert subject.model.bundle.manifest.precision == f"int{settings.get('bits', 4)}"
    assert (
        distance(
            bundle_logits(subject.bundle, ids), eager.logits(model, ids[:1], [*ids[1:], 0]).numpy()
        )
        < 0.03
    )


@pytest.mark.parametrize("kind", ["gpt2", "t5-v1.1", "bart"])
def test_other_families_quantized(build, kind):
    model, tokenizer, folder = build(kind)
    save_quantized(model, folder, group_size=16, act_order=True)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    ids, target = subject.ids(8), subject.ids(9)
    assert subject.model.score(ids, target) == pytest.approx(
        eager.log_probs(model, ids, target), abs=0.25
    )


def test_old_settings_file_beside_an_oddly_named_weights_file(tmp_path):
    folder = copy_of(REAL / "gptq-v1-actorder", tmp_path)
    edit_json(folder / "config.json", remove=["quantization_config"])
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true}')
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    bundle, _ = convert("auto", folder, tmp_path / "out")
    expected = np.load(folder / "expected.npz")
    assert (
        distance(
            bundle_logits(bundle, expected["input_ids"][0].tolist()),
            expected["logits"][0].astype(np.float32),
        )
        < 0.04
    )
    (folder / "quantize_config.json").unlink()
    with pytest.raises(CheckpointError, match="not their settings"):
        convert("auto", folder, tmp_path / "again")


@pytest.mark.parametrize(
    ("name", "label", "truth"),
    [("gptq-v1-actorder", "gptq_v2", "gptq"), ("gptq-v2-asym", "gptq", "gptq_v2")],
)
def test_a_label_that_disagrees_with_the_zero_points_is_noticed(tmp_path, name, label, truth):
    folder = copy_of(REAL / name, tmp_path)
    requantize(folder, checkpoint_format=label, format=label)
    with pytest.raises(CheckpointError, match=f'zero points disagree.*"{truth}"'):
        convert("auto", folder, tmp_path / "out")


def test_a_mislabelled_symmetric_8_bit_checkpoint_is_noticed(build, tmp_path):
    model, _, folder = build("llama")
    save_quantized(model, folder, format="gptq_v2", bits=8, sym=True)
    requantize(folder, checkpoint_format="gptq")
    with pytest.raises(CheckpointError, match="zero points disagree"):
        convert("auto", folder, tmp_path / "out")


def test_an_all_zero_g_idx_is_refused(tmp_path):
    folder = copy_of(REAL / "gptq-v1-actorder", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.g_idx"].zero_()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.down_proj\.g_idx"):
        convert("auto", folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"bits": 3}, "not 3"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"rotation": "hadamard"}, "rotation='hadamard'"),
        ({"meta": {"rotation": "random"}}, "rotation='random'"),
        ({"dynamic": {"+:.*mlp.*": {"adapter": {"rank": 8}}}}, "adapter="),
        ({"act_bits": 8}, "act_bits"),
        ({"extra_config": {"model.layers.0.mlp.up_proj": {"act_bits": 4}}}, "act_bits"),
        ({"method": "qqq"}, "qqq"),
        ({"data_type": "mx_fp"}, "data_type"),
        ({"newly_invented": 2}, "newly_invented"),
    ],
)
def test_other_packings_are_refused_by_name(tmp_path, changes, named):
    folder = copy_of(REAL / "gptq-v2-asym", tmp_path)
    requantize(folder, **changes)
    with pytest.raises(UnsupportedError, match=named):
        convert("auto", folder, tmp_path / "out")


def test_a_setting_in_the_quantizers_own_file_counts_too(tmp_path):
    folder = copy_of(REAL / "gptq-v2-asym", tmp_path)
    edit_json(folder / "quantize_config.json", rotation=None, newly_invented=False, act_bits=16)
    convert("auto", folder, tmp_path / "plain")
    edit_json(folder / "quantize_config.json", rotation="hadamard")
    with pytest.raises(UnsupportedError, match="rotation"):
        convert("auto", folder, tmp_path / "out")


@pytest.mark.parametrize("made", [transformers.GPTQConfig(4), transformers.AwqConfig()])
def test_every_setting_that_transformers_writes_is_known(tmp_path, made):
    config = {"quantization_config": json.loads(json.dumps(made.to_dict()))}
    assert read_quantization(tmp_path, config).format == made.quant_method


def test_a_4_bit_chat_call_samples_from_eager_modes_distribution(build):
    model, tokenizer, folder = build("llama")
    save_quantized(model, folder, group_size=16, act_order=True)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    prompt = "<s>Human: 怎么登上火星\n</s><s>Assistant: "
    options = {"do_sample": True, "top_k": 50, "top_p": 0.95, "temperature": 0.3}
    options |= {"repetition_penalty": 1.3, "max_new_tokens": 1}
    ids = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    expected = eager.generate(model, ids, **options)[1].scores[0][0].softmax(0).numpy()
    options |= {"add_special_tokens": False, "num_return_sequences": 64}
    drawn = [
        x.token_ids[0]
        for seed in range(40)
        for x in subject.model.search(prompt, seed=seed, **options)
    ]
    assert (expected > 0).sum() > 2
    assert (
        np.abs(np.bincount(drawn, minlength=len(expected)) / len(drawn) - expected).sum() / 2 < 0.1
    )
