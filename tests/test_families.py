"""One harness for every family, and the architecture faults that other exporters have had."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from convert.errors import CheckpointError, UnsupportedError
from convert.families import FAMILY_OF
from convert.pipeline import convert
from convert.quantize import choose
from runtime.backends.batching import TOKENS_PER_PASS
from tests.support import eager, models, tokenizers
from tests.support.files import edit_json
from tests.support.subject import Subject

pytestmark = pytest.mark.usefixtures("speculating")
every_kind = pytest.mark.parametrize("kind", models.KINDS)


def test_every_described_model_type_is_in_the_harness():
    assert {model_type for model_type, *_ in models.KINDS.values()} == set(FAMILY_OF) - {"whisper"}


@every_kind
def test_greedy_and_beams_match_eager(tiny, kind):
    subject = tiny(kind)
    inputs = [subject.ids(length) for length in (2, 9, 31)]
    found = subject.assert_matches(inputs, max_new_tokens=16)
    assert len({token for (best,) in found for token in best.token_ids}) > 3
    subject.assert_matches(inputs, max_new_tokens=10, num_beams=3, num_return_sequences=2)


@every_kind
def test_long_sources_and_pasts_score_as_eager(tiny, kind):
    subject = tiny(kind)
    inputs = [subject.ids(length) for length in (1, 300, 7, 1, 40)]
    targets = [subject.ids(length, seed=1) for length in (201, 2, 150, 1, 70)]
    for ids, target, found in zip(
        inputs, targets, subject.model.score(inputs, targets), strict=True
    ):
        assert found == pytest.approx(eager.log_probs(subject.eager, ids, target), abs=5e-4)


@every_kind
def test_text_in_and_out_matches_transformers(tiny, kind):
    subject = tiny(kind)
    text = "The ferry leaves at seven."
    ids = subject.tokenizer(text)["input_ids"]
    new = eager.tokens(subject.eager, ids, max_new_tokens=12)
    (best,) = subject.model.search(text, max_new_tokens=12)
    assert best.token_ids == new
    for skips in (True, False):
        found = subject.model.generate(text, max_new_tokens=12, skip_special_tokens=skips)
        assert found.strip() == subject.tokenizer.decode(new, skip_special_tokens=skips).strip()
    assert "".join(subject.model.stream(text, max_new_tokens=12)) == best.text


@pytest.mark.parametrize("kind", ["t5", "bart", "m2m_100", "llama", "gpt2"])
def test_batch_mates_do_not_change_an_output(tiny, kind):
    subject = tiny(kind)
    short = subject.ids(3)
    (alone,) = subject.model.search(short, max_new_tokens=20)
    inputs = [subject.ids(length) for length in (8, 64, 512)]
    *_, (beside,) = subject.assert_matches([*inputs, short], max_new_tokens=20)
    assert beside.token_ids == alone.token_ids
    assert beside.score == pytest.approx(alone.score, abs=1e-3)


@every_kind
def test_tiny_models_have_the_speed_paths_of_real_ones(tiny, kind):
    graphs = tiny(kind).model.bundle.manifest.graphs["cpu"]
    assert "draft" in graphs
    assert "proposed tokens" in [check.what for check in tiny(kind).report.checks]


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prompt_longer_than_one_chunk(build, kind):
    subject = Subject.converted(*build(kind, max_position_embeddings=4096))
    inputs = [subject.ids(2 * TOKENS_PER_PASS + 5), subject.ids(2)]
    subject.assert_matches(inputs, max_new_tokens=8, num_beams=2)


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_rows_are_refilled_in_a_job_larger_than_a_batch(tiny, kind):
    subject = tiny(kind)
    inputs = [subject.ids(1 + index % 40, seed=index) for index in range(300)]
    options = {"max_new_tokens": 24, "eos_token_id": list(range(4, 150, 6))}
    together = subject.model.search(inputs, **options)
    assert len({len(best.token_ids) for (best,) in together}) > 5
    for ids, (best,) in list(zip(inputs, together, strict=True))[::10]:
        assert best.token_ids == eager.tokens(subject.eager, ids, **options)


def test_m2m100_does_not_count_padding_as_a_position(tiny):
    subject = tiny("m2m_100")
    subject.assert_matches(
        [[5, 1, 1, 9, 7, 2]], max_new_tokens=8, forced_bos_token_id=1, num_beams=2
    )


@pytest.mark.parametrize(
    ("kind", "written", "scaled"),
    [
        ("t5", {}, True),
        ("t5", {"tie_word_embeddings": True}, True),
        ("t5", {"tie_word_embeddings": True, "scale_decoder_outputs": True}, True),
        ("t5", {"tie_word_embeddings": True, "scale_decoder_outputs": False}, False),
        ("t5-v1.1", {"tie_word_embeddings": False}, False),
        ("t5-v1.1", {"tie_word_embeddings": True, "scale_decoder_outputs": False}, False),
    ],
)
def test_t5_output_scaling_follows_old_and_new_configs(build, kind, written, scaled):
    model, tokenizer, folder = build(kind)
    model.config.scale_decoder_outputs = scaled
    model.save_pretrained(folder)
    edit_json(folder / "config.json", ["tie_word_embeddings", "scale_decoder_outputs"], **written)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=6)


def test_embeddings_follow_a_file_without_shared_weight(build):
    model, tokenizer, folder = build("t5-v1.1")
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    assert not torch.equal(tensors["lm_head.weight"], tensors["decoder.embed_tokens.weight"])
    save_file(tensors, folder / "model.safetensors")
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=6)


def test_marian_with_separate_vocabularies(build):
    def separate(folder):
        return tokenizers.marian(folder, tags=(), separate=True)

    model, tokenizer, folder = build(
        "marian", tokenizer=separate, share_encoder_decoder_embeddings=False, decoder_vocab_size=230
    )
    assert model.final_logits_bias.abs().max() > 0
    subject = Subject.converted(model, tokenizer, folder)
    (best,) = subject.assert_matches([subject.ids(6)], max_new_tokens=8)[0]
    expected = tokenizer(text="the road", text_target="the bridge")
    found = subject.model.score("the road", "the bridge")
    want = eager.log_probs(model, expected["input_ids"], expected["labels"])
    assert found == pytest.approx(want, abs=1e-4)
    known = [token for token in best.token_ids if token in tokenizer.decoder]
    text = subject.model.generate(subject.ids(6), max_new_tokens=8, skip_special_tokens=True)
    assert text == tokenizer.decode(known, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("t5", "decoder.block.1.layer.1.EncDecAttention.k.weight"),
        ("bart", "model.encoder.layers.0.fc1.bias"),
        ("llama", "lm_head.weight"),
    ],
)
def test_a_missing_weight_is_named(build, tmp_path, kind, name):
    model, _, folder = build(kind)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=name):
        convert("auto", folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu2"}, "relu2"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("llama", {"model_type": "homemade"}, "homemade"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_feature_that_the_network_lacks_is_refused_by_name(build, tmp_path, kind, changes, named):
    model, _, folder = build(kind)
    model.save_pretrained(folder)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=named):
        convert("auto", folder, tmp_path / "out")


def test_weights_are_stored_once(build, monkeypatch):
    monkeypatch.setattr(choose, "LARGE_HEAD", 1 << 60)  # no draft model, which has its own
    subject = Subject.converted(*build("bart"))
    manifest = json.loads((subject.bundle / "tercet.json").read_text())
    parameters = sum(tensor.numel() for tensor in subject.eager.parameters())
    assert manifest["files"]["weights.bin"]["size"] < 1.05 * 4 * parameters
