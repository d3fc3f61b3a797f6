"""LoRA adapters: which base they go into, and what cannot be merged."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import runtime
from convert.checkpoint import adapters
from convert.checkpoint.merge_detection import is_merged
from convert.errors import CheckpointError, ParityError, UnsupportedError
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager, models
from tests.support.files import edit_json, tercet
from tests.support.subject import Subject

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(model, folder, base, **lora):
    """Save a random adapter of `model`, which it changes in place."""
    lora = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | lora
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **lora))
    models.randomise(adapted, seed=1)  # only the adapter's weights are trainable
    adapted.save_pretrained(folder, save_embedding_layers=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base and str(base))
    return adapted


def assert_converts_to(model, source, **settings):
    subject = Subject.converted(model, None, source, save=False, **settings)
    subject.assert_matches([subject.ids(6)], max_new_tokens=6)
    assert tercet("parity", subject.bundle).status == 0
    return subject


@pytest.fixture
def llama(build):
    model, _, base = build("llama")
    model.save_pretrained(base)
    return model, base


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("t5", {"target_modules": ["q", "v"]}),
        ("qwen3", {"target_modules": ["q_proj", "lm_head"], "use_rslora": True}),
        ("llama", {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_folder_equals_the_adapted_model(build, tmp_path, kind, lora):
    model, tokenizer, base = build(kind)
    model.save_pretrained(base)
    ids = [5, 9, 33, 7]
    before = eager.log_probs(model, ids, ids)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **lora))
    models.randomise(adapted, seed=1)  # only the adapter's weights are trainable
    adapted.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    subject = Subject.converted(model, tokenizer, tmp_path / "adapter", save=False)
    subject.assert_matches([ids], max_new_tokens=8)
    assert subject.model.score(ids, ids) != pytest.approx(before, abs=0.05)

    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    del tensors[next(name for name in tensors if "lora_B" in name)]
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    with pytest.raises(CheckpointError, match="lora_B"):
        convert("auto", tmp_path / "adapter", tmp_path / "out")


@pytest.fixture
def pinned(hub, tmp_path):
    """An adapter of a branch of a hub model, whose main branch has other weights."""
    for seed, branch in enumerate(("main", "step1000")):
        snapshot = hub.snapshot("example/base", branch)
        model, _ = models.build("llama", snapshot, seed=seed)
        model.save_pretrained(snapshot)
    adapt(model, tmp_path / "adapter", "example/base")
    edit_json(tmp_path / "adapter/adapter_config.json", revision="step1000")
    return model, tmp_path / "adapter", snapshot.name


def test_an_adapter_goes_into_the_revision_that_it_names(pinned):
    model, folder, commit = pinned
    base = assert_converts_to(model, folder).model.bundle.manifest.source.base
    assert (base.name, base.commit) == ("example/base", commit)


def test_parity_fails_an_adapter_that_went_into_another_revision(pinned, tmp_path, monkeypatch):
    named = adapters._named_base
    monkeypatch.setattr(adapters, "_named_base", lambda x: named(x | {"revision": None}))
    with pytest.raises(ParityError):
        convert("auto", pinned[1], tmp_path / "out")


def test_base_takes_the_place_of_a_quantized_or_missing_one(llama, tmp_path):
    (model, base), folder = llama, tmp_path / "adapter"
    model.config.save_pretrained(tmp_path / "bnb")
    edit_json(tmp_path / "bnb/config.json", quantization_config={"quant_method": "bitsandbytes"})
    adapt(model, folder, None)
    for named in (tmp_path / "bnb", tmp_path / "on another machine", None):
        edit_json(folder / "adapter_config.json", base_model_name_or_path=named and str(named))
        with pytest.raises(runtime.TercetError, match=r"base.* --base"):
            convert("auto", folder, tmp_path / "out")
    assert_converts_to(model, folder, base=str(base))
    with pytest.raises(runtime.OptionError, match="is for an adapter"):
        convert("auto", base, tmp_path / "out", Settings(base=str(base)))


@pytest.mark.parametrize("names", ["nothing", "itself", "another model"])
@pytest.mark.parametrize("merged", [True, False])
def test_a_folder_with_a_whole_model_and_an_adapter(llama, tiny, merged, names):
    model, folder = llama
    base = {"nothing": None, "itself": folder, "another model": tiny("llama", seed=1).source}[names]
    adapted = adapt(model, folder, base)
    if merged:
        model = adapted.merge_and_unload()
        model.save_pretrained(folder)
    subject = assert_converts_to(model, folder)
    assert ("--base would" if merged else "--merged would") in subject.report.table()


@pytest.mark.parametrize("size", [1e-6, 3e-4, 1e-3, 0.1])
def test_an_update_that_bf16_rounds_away_is_never_judged_wrongly(size):
    generator = torch.Generator().manual_seed(0)
    weight, update = torch.randn(2, 4000, 4000, generator=generator)
    before, update = (0.2 * weight).bfloat16().float(), size * update
    after = (before + update).bfloat16().float()
    found = [is_merged([(x, update)]) for x in (before, after)]
    assert found == ([False, True] if size > 3e-4 else [None, None])


def test_a_flag_settles_whether_an_adapter_is_merged(llama, tmp_path):
    model, folder = llama
    adapted = adapt(copy.deepcopy(model), folder, None)
    for name, layer in adapted.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):  # half of the update
            model.get_submodule(name).weight.data += layer.get_delta_weight("default").data / 2
    model.save_pretrained(folder)
    with pytest.raises(CheckpointError, match=r"unclear.*--merged.*--base"):
        convert("auto", folder, tmp_path / "out")
    assert_converts_to(model, folder, merged=True)
    peft.PeftModel.from_pretrained(model, folder)
    assert_converts_to(model, folder, base=str(folder))


def test_grown_embeddings_need_their_tokenizer(build, tmp_path):
    (model, tokenizer, base), folder = build("llama"), tmp_path / "adapter"
    model.save_pretrained(base)
    tokenizer.add_tokens(["<city>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapt(model, folder, base, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(CheckpointError, match="--tokenizer"):
        convert("auto", folder, tmp_path / "out")
    named = assert_converts_to(model, folder, tokenizer=str(tmp_path / "tokenizer"))
    tokenizer.save_pretrained(folder)
    for subject in (named, assert_converts_to(model, folder)):
        last = {"max_new_tokens": 1, "forced_eos_token_id": len(tokenizer) - 1}
        assert subject.model.generate("a", **last) == "<city>"


@pytest.mark.parametrize(
    "setting",
    [
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [0, 1]]},
        {"init_lora_weights": "loftq"},
        {"task_type": "SEQ_CLS"},
        {"newly_invented": True},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_merged_is_refused_by_name(llama, tmp_path, setting):
    adapt(llama[0], tmp_path / "adapter", llama[1])
    edit_json(tmp_path / "adapter/adapter_config.json", **setting)
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        convert("auto", tmp_path / "adapter", tmp_path / "out")


def test_an_adapter_weight_that_nothing_reads_is_named(llama, tmp_path):
    adapt(llama[0], tmp_path / "adapter", llama[1])
    file = tmp_path / "adapter/adapter_model.safetensors"
    extra = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 32)}
    save_file(load_file(file) | extra, file)
    with pytest.raises(CheckpointError, match=r"up_proj\.lora_A"):
        convert("auto", tmp_path / "adapter", tmp_path / "out")
