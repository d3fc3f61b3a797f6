"""Checkpoints and tokenizers as people have them."""

import json
import os

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

import runtime
from convert.errors import CheckpointError, UnsupportedError
from convert.pipeline import convert
from tests.support import eager, models, tokenizers
from tests.support.files import copy_of, edit_json
from tests.support.subject import Subject
from tests.support.tokenizers import CHINESE


def keep_only(folder, *names):
    for path in folder.iterdir():
        if path.name not in names:
            path.unlink()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_sharded_weights_of_any_float_type(build, dtype):
    model, tokenizer, folder = build("t5-v1.1")
    model.to(dtype).save_pretrained(folder, max_shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    subject = Subject.converted(model.float(), tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=8)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_fine_tune_with_only_a_sentencepiece_model(build, zipped):
    model, tokenizer, folder = build("t5")
    model.save_pretrained(folder)
    torch.save(
        model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    keep_only(folder, "config.json", "pytorch_model.bin", "spiece.model")
    subject = Subject.converted(model, tokenizer, folder, save=False)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=tokenizers.t5_pieces())
    (best,) = subject.model.search(CHINESE, max_new_tokens=8, target_prefix="今天天气")
    prefix = [0, *pieces.encode("今天天气")]
    assert best.token_ids == eager.tokens(
        model, [*pieces.encode(CHINESE), 1], prefix=prefix, max_new_tokens=8
    )
    assert best.text.startswith("今天天气")


def test_sharded_bin_weights_from_a_base_model(build):
    model, tokenizer, folder = build("gpt2")
    model.config.save_pretrained(folder)
    state, shards = model.transformer.state_dict(), {}
    for index in range(2):
        part, name = dict(list(state.items())[index::2]), f"pytorch_model-{index}-of-2.bin"
        torch.save(part, folder / name)
        shards |= dict.fromkeys(part, name)
    edit_json(folder / "pytorch_model.bin.index.json", metadata={}, weight_map=shards)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=8)


@pytest.mark.parametrize("names_its_class", [True, False])
def test_a_chinese_t5_with_a_bert_tokenizer(tmp_path, names_its_class):
    words = ["[PAD]", *(f"[unused{i}]" for i in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(set(CHINESE))
    folder = tmp_path / "chinese"
    model, _ = models.build(
        "t5-v1.1", folder, vocab_size=len(words), decoder_start_token_id=101, eos_token_id=102
    )
    keep_only(folder)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    if names_its_class:
        edit_json(folder / "config.json", tokenizer_class="BertTokenizer")
    subject = Subject.converted(model, None, folder, save=False)
    options = {"max_new_tokens": 8, "suppress_tokens": list(range(102))}
    (best,) = subject.model.search("今天天气", **options)
    expected = eager.tokens(model, [101, *map(words.index, "今天天气"), 102], **options)
    assert best.token_ids == expected
    assert best.text == " ".join(words[token] for token in expected if token > 103) != ""


def test_marian_ids_and_language_tags(build):
    subject = Subject.converted(*build("marian", tokenizer=tokenizers.marian))
    text = f"The ferry leaves. {CHINESE}"
    assert sorted(subject.model.languages) == ["es", "pt"]
    found = subject.model.search([text, text], target_lang=["pt", ">>es<<"], max_new_tokens=8)
    for tag, (best,) in zip([">>pt<<", ">>es<<"], found, strict=True):
        ids = subject.tokenizer(f"{tag} {text}")["input_ids"]
        assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=8)
        assert best.text == subject.tokenizer.decode(best.token_ids, skip_special_tokens=True)
        assert subject.model.generate(f"{tag} {text}", max_new_tokens=8) == best.text
    with pytest.raises(runtime.OptionError, match="needs a target language"):
        subject.model.generate(text)


@pytest.mark.parametrize(
    ("kind", "make", "codes", "option"),
    [
        ("m2m_100", tokenizers.nllb, ("deu_Latn", "fra_Latn", "zho_Hans"), "forced_bos_token_id"),
        ("m2m_100", tokenizers.m2m100, ("de", "fr", "zh"), "forced_bos_token_id"),
        ("mbart", tokenizers.mbart50, ("de_DE", "fr_XX", "zh_CN"), "forced_bos_token_id"),
        ("mbart", tokenizers.mbart, ("de_DE", "fr_XX", "zh_CN"), "decoder_start_token_id"),
    ],
)
def test_source_and_target_languages(build, kind, make, codes, option):
    subject = Subject.converted(*build(kind, tokenizer=make, vocab_size=520))
    tokenizer, (source, *targets), text = subject.tokenizer, codes, "Der Zug nach Hamburg."
    assert set(codes) <= set(subject.model.languages)
    found = subject.model.search(
        [text] * 2, source_lang=source, target_lang=targets, max_new_tokens=8
    )
    tokenizer.src_lang = source
    for target, (best,) in zip(targets, found, strict=True):
        token = tokenizer.convert_tokens_to_ids(f"__{target}__" if len(target) == 2 else target)
        ids = tokenizer(text)["input_ids"]
        assert best.token_ids == eager.tokens(
            subject.eager, ids, max_new_tokens=8, **{option: token}
        )
        tokenizer.tgt_lang = target
        labels = tokenizer(text_target="the road")["input_ids"]
        with torch.no_grad():
            loss = subject.eager(torch.tensor([ids]), labels=torch.tensor([labels])).logits
        if option == "decoder_start_token_id" or kind == "m2m_100":  # where training starts alike
            want = loss[0].log_softmax(-1)[range(len(labels)), labels].tolist()
            got = subject.model.score(text, "the road", source_lang=source, target_lang=target)
            assert got == pytest.approx(want[: len(got)], abs=1e-4)
    assert found[0][0].token_ids != found[1][0].token_ids
    with pytest.raises(runtime.OptionError, match="Unknown language 'xx'"):
        subject.model.generate(text, target_lang="xx")
    with pytest.raises(runtime.OptionError, match="needs a target language"):
        subject.model.generate(text)


def test_a_tokenizer_larger_than_the_model(build):
    model, tokenizer, folder = build("t5")
    tokenizer.add_tokens(["<city>"])
    tokenizer.save_pretrained(folder)
    subject = Subject.converted(model, tokenizer, folder)
    subject.assert_matches([tokenizer("the road")["input_ids"]], max_new_tokens=4)
    with pytest.raises(runtime.InputError, match=r"'<city>'.*not resized"):
        subject.model.generate("the <city> road")


@pytest.mark.parametrize("kind", ["t5-v1.1", "llama", "byt5", "marian"])
def test_added_tokens_and_a_model_resized_past_its_tokenizer(build, kind):
    model, tokenizer, folder = build(kind, vocab_size=448)
    tokenizer.add_tokens(["<city>"])
    tokenizer.save_pretrained(folder)
    subject = Subject.converted(model, tokenizer, folder)
    ids = tokenizer("the <city> road")["input_ids"]
    assert len(tokenizer) - 1 in ids
    (best,) = subject.model.search("the <city> road", max_new_tokens=8)
    assert best.token_ids == eager.tokens(model, ids, max_new_tokens=8)
    (unknown,) = subject.model.search("a", max_new_tokens=1, forced_eos_token_id=447)
    assert (unknown.token_ids, unknown.text) == ([447], "\ufffd")


def test_a_prompt_that_spells_out_its_special_tokens(tiny):
    subject = tiny("llama")
    prompt = "<s>Human: 怎么登上火星\n</s><s>Assistant: "
    ids = subject.tokenizer(prompt, add_special_tokens=False)["input_ids"]
    assert subject.tokenizer.unk_token_id not in ids
    assert ids[1] != ids[0] == subject.tokenizer.bos_token_id
    (best,) = subject.model.search(prompt, add_special_tokens=False, max_new_tokens=8)
    assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=8)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_chat_goes_through_the_checkpoints_template(tiny, kind):
    subject = tiny(kind)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 1 + 1 }}?"}]
    ids = subject.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    new = eager.tokens(subject.eager, ids, max_new_tokens=8)
    text = subject.tokenizer.decode(new, skip_special_tokens=True)
    assert subject.model.generate(chat, max_new_tokens=8) == text
    assert subject.model.generate([chat, "a"], max_new_tokens=8)[0] == text
    assert "".join(subject.model.stream(chat, max_new_tokens=8)) == text


def test_a_continuation_keeps_its_leading_space(tiny):
    subject = tiny("llama")
    word = subject.tokenizer.convert_tokens_to_ids("▁the")
    assert subject.model.generate("over", max_new_tokens=1, forced_eos_token_id=word) == " the"


def test_a_pickle_with_code_is_not_run(build, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, _, folder = build("t5")
    model.config.save_pretrained(folder)
    torch.save(model.state_dict() | {"extra": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="will not unpickle"):
        convert("t5", folder, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_json_files_saved_by_windows(build):
    model, tokenizer, folder = build("t5")
    model.save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        text = (folder / name).read_text()
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)


def test_an_unsupported_checkpoint_default_is_refused_by_name(build, tmp_path):
    model, _, folder = build("t5")
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", typical_p=0.5, do_sample=True)
    with pytest.raises(UnsupportedError, match="typical_p"):
        convert("t5", folder, tmp_path / "out")


def test_an_unsupported_sampling_default_is_refused_only_when_sampling(build):
    model, tokenizer, folder = build("t5")
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", typical_p=0.5, do_sample=False)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)
    with pytest.raises(runtime.OptionError, match="typical_p=None"):
        subject.model.generate("a", do_sample=True)
    assert subject.model.search("a", do_sample=True, typical_p=None, max_new_tokens=4)


def test_defaults_that_only_choose_how_transformers_computes(build):
    model, tokenizer, folder = build("llama")
    model.save_pretrained(folder)
    settings = {"use_cache": False, "cache_implementation": "static", "prompt_lookup_num_tokens": 3}
    edit_json(folder / "generation_config.json", low_memory=True, **settings)
    edit_json(folder / "config.json", use_cache=False, return_dict=False)
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)


def test_linear_rope_reaches_its_scaled_length(build):
    subject = Subject.converted(*build("llama-linear", max_position_embeddings=64))
    subject.assert_matches([subject.ids(240)], max_new_tokens=8)


@pytest.mark.parametrize(
    ("kind", "rename"),
    [
        ("t5", "_orig_mod.{}".format),
        ("t5", "model.{}".format),
        ("bart", "module.model.{}".format),
        ("llama", "model.{}".format),
        ("qwen3", "_orig_mod.{}".format),
        (
            "gpt2",
            lambda name: "module." + name.replace(".attn.", "._checkpoint_wrapped_module.attn."),
        ),
    ],
)
def test_weight_names_under_a_training_wrapper(build, kind, rename):
    model, tokenizer, folder = build(kind)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {rename(name): x for name, x in tensors.items()}
    save_file(renamed | {"v_head.summary.bias": torch.ones(1)}, folder / "model.safetensors")
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=6)


def with_extra_weights(build, kind, extra):
    model, tokenizer, folder = build(kind)
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    return Subject.converted(model, tokenizer, folder, save=False)


@pytest.mark.parametrize(
    ("kind", "name", "named"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias", "no place for"),
        ("llama", "model.layers.2.mlp.up_proj.weight", "no place for"),
        ("t5", "encoder.prompt.weight", "no place for"),
        ("bart", "classification_head.dense.weight", "classifier"),
        ("llama", "score.weight", "classifier"),
        ("llama", "model.layers.0.self_attn.q_proj.lora_A.default.weight", "unmerged LoRA"),
    ],
)
def test_a_weight_that_nothing_reads_is_named(build, kind, name, named):
    with pytest.raises(runtime.TercetError, match=f"{named}.*{name}"):
        with_extra_weights(build, kind, {name: torch.ones(32)})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias", 0),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", 1),
        ("gpt2", "transformer.h.0.attn.masked_bias", 1),
        ("gpt2", "v_head.summary.weight", 1),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", 1),
        ("bart", "model.encoder.version", 1),
    ],
)
def test_a_weight_that_is_known_to_be_harmless_is_left_out(build, kind, name, value):
    subject = with_extra_weights(build, kind, {name: torch.full((32,), float(value))})
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"],
)
def test_any_file_that_is_a_git_lfs_pointer_is_named(tiny, tmp_path, name):
    folder = copy_of(tiny("t5").source, tmp_path)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(CheckpointError, match=f"{name} is a Git LFS pointer"):
        convert("t5", folder, tmp_path / "out")


def test_a_trainers_folder_points_to_its_latest_checkpoint(tiny, tmp_path):
    for step in (500, 1500, 1000):
        tiny("t5").eager.config.save_pretrained(tmp_path / f"run/checkpoint-{step}")
    with pytest.raises(CheckpointError, match=r"checkpoint-1500\?"):
        convert("t5", tmp_path / "run", tmp_path / "out")


def test_a_t5_that_states_no_start_token_starts_from_padding(build):
    model, tokenizer, folder = build("t5")
    model.save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, remove=["decoder_start_token_id"])
    subject = Subject.converted(model, tokenizer, folder, save=False)
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)
    assert (
        json.loads((subject.bundle / "tercet.json").read_text())["generation"][
            "decoder_start_token_id"
        ]
        == 0
    )


@pytest.mark.slow
def test_a_model_over_two_gigabytes_converts_moves_and_loads(build, tmp_path):
    model, tokenizer, folder = build("t5", d_model=1024, d_ff=70_000, d_kv=64)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.mul_(0.1 if tensor.ndim > 1 else 1)
    subject = Subject.converted(model, tokenizer, folder)
    assert (subject.bundle / "weights.bin").stat().st_size > 2**31
    subject.bundle = subject.bundle.rename(tmp_path / "moved")
    subject.assert_matches([subject.ids(6)], max_new_tokens=4)
