"""Parity must fail whenever Tercet misreads a checkpoint in a way that changes the model."""

import copy
import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from convert import pipeline
from convert.checkpoint import source
from convert.errors import CheckpointError, ParityError, UnsupportedError
from convert.families import FAMILY_OF
from convert.families.weights import Weights
from convert.parity import check, reference
from convert.quantize import choose
from tests.support import eager, models, speech
from tests.support.files import copy_of, edit_json
from tests.support.subject import Subject

# Between them, these have every kind of weight that the families read.
QUICK = ("umt5", "mbart", "llama-biased", "qwen3", "gpt2", "whisper")
OTHERS = ("t5", "mt5", "bart", "marian", "m2m_100", "pegasus", "blenderbot")
OTHERS += ("llama3", "llama-yarn", "mistral", "ministral", "qwen2")
ALWAYS_DROPPED = ("umt5", "llama-biased", "qwen3", "gpt2")  # the rest take too long
OTHER_WORDS = {
    **dict.fromkeys(("gelu", "gelu_new", "silu", "swish"), "relu"),
    "relu": "gelu",
    "full_attention": "sliding_attention",
    "sliding_attention": "full_attention",
    **dict.fromkeys(("yarn", "llama3"), "linear"),
}
# Ten times parity's tolerance. Parity has its own inputs, on which a change may show less.
NOTICEABLE = 10 * check.TOLERANCE


@pytest.fixture(autouse=True)
def no_draft(monkeypatch):
    """It would only slow these hundreds of conversions."""
    monkeypatch.setattr(choose, "LARGE_HEAD", 1 << 60)


def misreadings(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 1, *[value - 1] * (value > 1)]
    if isinstance(value, float):
        return [0.1 if value < 0.01 else value * 3]
    if isinstance(value, str):
        return [OTHER_WORDS[value]] if value in OTHER_WORDS else []
    if isinstance(value, list):
        return [[*value[:-1], last] for item in value[-1:] for last in misreadings(item)]
    if isinstance(value, dict):
        return [value | {key: new} for key, old in value.items() for new in misreadings(old)]
    return []


@torch.no_grad()
def outputs(subject, model):
    if model.config.model_type == "whisper":
        features = speech.extractor_for(model)(speech.noise(2), return_tensors="pt")
        return model(**features, decoder_input_ids=torch.tensor([subject.ids(40)])).logits
    return eager.logits(model, subject.ids(40), subject.ids(40, seed=1), start=0)


def changes(subject, model):
    before, after = outputs(subject, subject.eager), outputs(subject, model)
    return (
        before.shape != after.shape
        or (after - before).abs().max() > NOTICEABLE * before.abs().max()
    )


def with_config(subject, name, value):
    """The eager model with one field changed. None if its weights no longer fit."""
    config = copy.deepcopy(subject.eager.config)
    setattr(config, name, value)
    with suppress(Exception):
        model = type(subject.eager)(config).eval()
        state = copy.deepcopy(subject.eager.state_dict())
        if not model.load_state_dict(state, strict=False, assign=True).missing_keys:
            outputs(subject, model)
            return model
    return None


def test_every_model_type_is_mutated():
    assert {models.KINDS.get(kind, [kind])[0] for kind in QUICK + OTHERS} == set(FAMILY_OF)


@pytest.mark.parametrize("kind", QUICK + OTHERS)
def test_a_misread_config_field_never_gives_a_bundle(tiny, tmp_path, monkeypatch, kind):
    subject, caught = tiny(kind), set()
    opened = pipeline.open_checkpoint
    for name, right in subject.eager.config.to_dict().items():
        for wrong in misreadings(right):
            model = with_config(subject, name, wrong)
            if model is None or not changes(subject, model):
                continue

            def misread(*arguments, name=name, wrong=wrong):
                checkpoint = opened(*arguments)
                setattr(checkpoint.config, name, wrong)
                checkpoint.raw_config[name] = wrong
                return checkpoint

            monkeypatch.setattr(pipeline, "open_checkpoint", misread)
            with pytest.raises((ParityError, CheckpointError, UnsupportedError)) as refusal:
                pipeline.convert("auto", subject.source, tmp_path / f"{name}={wrong}"[:80])
            caught |= {name} if refusal.type is ParityError else set()
    assert len(caught) >= 2, caught


@pytest.mark.parametrize(
    "kind",
    [x if x in ALWAYS_DROPPED else pytest.param(x, marks=pytest.mark.slow) for x in QUICK + OTHERS],
)
def test_a_dropped_weight_fails_parity(tiny, tmp_path, monkeypatch, kind):
    """Each kind of weight is dropped from its last layer, where it has the least effect."""
    subject, get, names = tiny(kind), Weights.get, []
    monkeypatch.setattr(Weights, "get", lambda *x: names.append(x[1]) or get(*x))
    pipeline.families.describe(pipeline.open_checkpoint(str(subject.source)))
    last_of_kind = {re.sub(r"(block|layers|h)\.\d+", "", name): name for name in names}
    caught = 0
    for name in last_of_kind.values():
        model = copy.deepcopy(subject.eager)
        tensor = model.state_dict()[name]
        tensor.fill_(tensor.ndim == 1 and name.endswith("weight"))  # a norm's gain drops to 1
        if not changes(subject, model):  # such as a key's bias, which softmax cancels
            continue

        def dropped(weights, asked, *shape, name=name, tensor=tensor):
            weight = get(weights, asked, *shape)
            return replace(weight, load=tensor.clone) if asked == name else weight

        monkeypatch.setattr(Weights, "get", dropped)
        with pytest.raises(ParityError, match="differ"):
            pipeline.convert("auto", subject.source, tmp_path / name)
        caught += 1
    assert caught >= 0.7 * len(last_of_kind)


@pytest.mark.parametrize(
    "misread",
    [{"eos_token_id": 7}, {"decoder_start_token_id": 3}, {"max_length": 99}, {"num_beams": None}],
    ids=str,
)
def test_a_misread_decoding_default_fails_parity(tiny, tmp_path, monkeypatch, misread):
    folder, read = copy_of(tiny("bart").source, tmp_path), source.read_generation_config
    edit_json(folder / "generation_config.json", num_beams=2)
    monkeypatch.setattr(source, "read_generation_config", lambda path: read(path) | misread)
    with pytest.raises(ParityError, match=f"The default {next(iter(misread))}"):
        pipeline.convert("bart", folder, tmp_path / "out")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("right", "wrong"), [(300, None), (None, 300)])
def test_a_misread_window_fails_however_wide_it_is(build, monkeypatch, precision, right, wrong):
    model, tokenizer, folder = build("mistral", sliding_window=right)
    subject = Subject.converted(model, tokenizer, folder, precision=precision)
    assert ("after 428 tokens" in subject.report.table()) == (right is not None)
    monkeypatch.setattr("convert.families.llama._window", lambda *_: wrong)
    with pytest.raises(ParityError, match="after 428 tokens"):
        Subject.converted(model, tokenizer, folder, precision=precision)


def test_a_window_counts_wherever_the_config_keeps_it():
    parts = {"encoder": {"sliding_window": 512}, "decoder": {"sliding_window": 2048}}
    assert reference._reach(transformers.T5GemmaConfig(**parts)) == 2048
    assert reference._reach(transformers.T5Config(relative_attention_max_distance=300)) == 300
    assert reference._reach(transformers.Qwen2Config(sliding_window=4096)) == 0


def test_a_tensor_that_the_bundle_lacks_fails_parity(tiny, tmp_path, monkeypatch):
    folder, run = tiny("t5").source, check.run_cases

    def without_a_layer(*arguments):
        return [{k: v for k, v in x.items() if k != "cross.1.key"} for x in run(*arguments)]

    monkeypatch.setattr(check, "run_cases", without_a_layer)
    with pytest.raises(ParityError, match=r"no tensor cross\.1\.key"):
        pipeline.convert("t5", folder, tmp_path / "out")


def test_the_reference_reads_untied_embeddings_for_itself(build, monkeypatch, tmp_path):
    model, _, folder = build("t5-v1.1")
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    save_file(tensors, folder / "model.safetensors")
    monkeypatch.setattr(Weights, "head", lambda _, embedding: embedding)
    monkeypatch.setattr(Weights, "unused", lambda _: set())
    with pytest.raises(ParityError, match="logits"):
        pipeline.convert("t5", folder, tmp_path / "out")


def test_a_mistral_with_layer_types_slides_only_where_they_say(build):
    model, tokenizer, folder = build("ministral")
    model.save_pretrained(folder)
    edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    auto = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    subject = Subject.converted(auto, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(30)], max_new_tokens=8)
