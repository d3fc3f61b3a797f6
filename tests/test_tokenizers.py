"""A bundle gives the ids that its model was trained on, however the tokenizer was saved."""

import json
import random

import pytest
import sentencepiece
import tokenizers as library
import transformers

import runtime
from convert import pipeline
from convert.errors import CheckpointError, ParityError, UnsupportedError
from convert.pipeline import convert
from convert.settings import Settings
from runtime.bundle.folder import LFS_POINTER
from runtime.core.options import Options
from runtime.text.streaming import TextStream
from tests.support import drawn_tokenizers, eager, models, tokenizers
from tests.support.drawn_tokenizers import LINES, ROLES, save_as_version_4
from tests.support.files import copy_of, edit_json, tercet
from tests.support.subject import Subject

SKIPPING = Options(skip_special_tokens=True)
WORDS = [
    *" ".join(LINES).split(),
    *(
        "Wałęsa",
        "ÖSTERREICH",
        "鷺",
        "🙂",
        "ﬁ",
        "e\u0301",
        "١٢٣",
        "2024",
        "\n",
        "\t",
        " ",
        "  ",
        "ｶﾅ",
    ),
]


def converted(folder, kind, size, version=4, **settings):
    """A tiny model, saved beside the tokenizer files that are in `folder`."""
    model_type, config, _ = models.KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **config, vocab_size=size)
    model = models.from_config(config)
    model.save_pretrained(folder)
    if version == 4:
        edit_json(folder / "config.json", transformers_version="4.30.2")
    return Subject.converted(model, None, folder, save=False, **settings)


def ids_of(subject, text):
    (request,) = subject.model.processor.requests([text], {})
    return request.source or request.prompt


def text_of(subject, ids):
    return subject.model.processor.tokenizer.decode(ids, options=SKIPPING)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("draw", [drawn_tokenizers.draw_json, drawn_tokenizers.draw_pieces])
def test_any_tokenizer_gives_its_own_ids_and_text(folder, draw, version, seed):
    rng = random.Random(f"{version} {seed}")
    own = draw(rng, folder, version)
    subject = converted(folder, own.kind, own.size, version, layout="standard")
    for _ in range(40):
        text = "road " + "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(8))
        ids = own.encode(text)
        assert ids_of(subject, text) == ids
        assert text_of(subject, ids) == own.decode(ids)
        assert "".join(stream(subject, ids)) == own.decode(ids)


def stream(subject, ids):
    pieces = TextStream(subject.model.processor.tokenizer, [], SKIPPING)
    return [*map(pieces.push, ids), pieces.finish()]


def lower_casing_t5(folder):
    own = library.Tokenizer.from_str(tokenizers.t5(folder).backend_tokenizer.to_str())
    (folder / "spiece.model").unlink()
    own.normalizer = library.normalizers.Lowercase()
    own.save(str(folder / "tokenizer.json"))
    save_as_version_4(folder, "T5Tokenizer", extra_ids=4)
    return own


@pytest.mark.parametrize(("version", "follows"), [(4, "the file"), (5, "transformers 5")])
def test_the_file_is_followed_unless_version_5_saved_the_checkpoint(folder, version, follows):
    own, text = lower_casing_t5(folder), "The Library"
    subject = converted(folder, "t5", own.get_vocab_size(), version)
    rebuilt = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert rebuilt != own.encode(text).ids
    assert ids_of(subject, text) == (own.encode(text).ids if version == 4 else rebuilt)
    assert f"The bundle follows {follows}" in subject.report.table()
    assert f"The bundle follows {follows}" in tercet("inspect", subject.bundle).out


def test_parity_fails_a_bundle_that_has_the_rebuilt_tokenizer(folder, tmp_path, monkeypatch):
    subject = converted(folder, "t5", lower_casing_t5(folder).get_vocab_size())
    write = pipeline.write_tokenizer

    def write_rebuilt(source, bundle):
        spec = write(source, bundle)
        rebuilt = transformers.AutoTokenizer.from_pretrained(subject.source)
        rebuilt.backend_tokenizer.save(str(bundle / "tokenizer.json"))
        return spec

    monkeypatch.setattr(pipeline, "write_tokenizer", write_rebuilt)
    with pytest.raises(ParityError, match="The tokenizer gives"):
        convert("t5", folder, tmp_path / "out")


@pytest.mark.parametrize("settings", [{"model_type": "bpe"}, {"byte_fallback": True}])
def test_a_t5_follows_its_own_sentencepiece_model(folder, settings):
    model = tokenizers.pieces_model(460, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, **settings)
    (folder / "spiece.model").write_bytes(model)
    save_as_version_4(folder, "T5Tokenizer", extra_ids=2)
    own = sentencepiece.SentencePieceProcessor(model_proto=model)
    subject = converted(folder, "t5", len(own) + 2)
    for text in (*tokenizers.TEXT, "the heron 鷺 waited"):
        assert ids_of(subject, text) == [*own.encode(text), 1]
    assert ids_of(subject, "the <extra_id_0>") == [*own.encode("the"), len(own) + 1, 1]
    if "byte_fallback" in settings:
        assert subject.model.generate("a", target_prefix="鷺 𠮷", max_new_tokens=1).startswith(
            "鷺 𠮷"
        )


@pytest.mark.parametrize("make", [tokenizers.mbart50, tokenizers.nllb])
def test_fairseq_models_shift_their_pieces_by_one(folder, make):
    tokenizer = make(folder)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class=type(tokenizer).__name__,
        additional_special_tokens=["eng_Latn", "deu_Latn"] * (make is tokenizers.nllb),
    )
    own = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    subject, text = converted(folder, "mbart", 520), "Der Zug nach Hamburg"
    language = subject.model.languages[1]
    (request,) = subject.model.processor.requests([text], {"target_lang": language})
    assert request.source[1:] == [*(token + 1 for token in own.encode(text)), 2]


@pytest.mark.parametrize(("legacy", "space"), [(None, " "), (True, " "), (False, "")])
def test_llamas_sentencepiece_settings(folder, legacy, space):
    tokenizers.llama(folder)
    save_as_version_4(folder, "LlamaTokenizer", legacy=legacy)
    own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": len(own) + 5}))
    ids = ids_of(converted(folder, "llama", len(own) + 8), "the<tool>road")
    before, after = ids[: ids.index(len(own) + 5)], ids[ids.index(len(own) + 5) + 1 :]
    assert before == [own.bos_id(), *own.encode("the")]
    assert "".join(own.id_to_piece(after)).replace("▁", " ") == f"{space}road"


@pytest.mark.parametrize("version", [4, 5])
def test_a_korean_bart_whose_rebuilt_tokenizer_reads_nothing(folder, version):
    lines = ["오늘 날씨가 좋습니다", "배는 일곱 시에 떠납니다", "도서관은 자정까지 엽니다"]
    own = library.Tokenizer(library.models.BPE(unk_token="<unk>"))
    own.pre_tokenizer, own.decoder = (
        library.pre_tokenizers.Metaspace(),
        library.decoders.Metaspace(),
    )
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = library.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    own.train_from_iterator(lines, trainer)
    own.save(str(folder / "tokenizer.json"))
    subject = converted(folder, "bart", own.get_vocab_size(), version)
    assert ids_of(subject, lines[1]) == own.encode(lines[1]).ids
    assert text_of(subject, own.encode(lines[1]).ids) == lines[1]


def test_settings_that_training_left_in_the_file_are_switched_off(folder):
    own = tokenizers.byte_level(folder).backend_tokenizer
    expected = own.encode(LINES[0]).ids
    own.model.dropout = 0.5
    own.enable_truncation(4)
    own.enable_padding(length=99, pad_id=1, pad_token="<pad>")
    own.save(str(folder / "tokenizer.json"))
    assert ids_of(converted(folder, "gpt2", own.get_vocab_size()), LINES[0]) == expected


def test_a_tokenizer_json_that_the_models_class_cannot_load(folder):
    words = {word: id for id, word in enumerate(["<pad>", "</s>", "<unk>", "C", "=", "O"])}
    own = library.Tokenizer(library.models.WordLevel(words, unk_token="<unk>"))
    own.pre_tokenizer = library.pre_tokenizers.Split("", "isolated")
    own.save(str(folder / "tokenizer.json"))
    subject = converted(folder, "t5", 40)
    assert ids_of(subject, "C=ON") == [3, 4, 5, 2]
    assert "The bundle follows the file" in subject.report.table()


def test_blenderbot_ends_its_input_as_version_4_did(folder):
    own = tokenizers.byte_level(folder).backend_tokenizer
    own.model.save(str(folder))
    save_as_version_4(folder, "BlenderbotTokenizer", add_prefix_space=True, mask_token=None)
    subject = converted(folder, "blenderbot", own.get_vocab_size())
    assert ids_of(subject, "the road") == [*own.encode(" the road").ids, 2]


def test_special_tokens_saved_as_dictionaries(folder):
    own = tokenizers.byte_level(folder).backend_tokenizer
    own.model.save(str(folder))
    entry = {"single_word": False, "lstrip": True, "rstrip": False, "normalized": True}
    edit_json(
        folder / "special_tokens_map.json",
        **{role: entry | {"content": token} for role, token in ROLES.items()},
        additional_special_tokens=[entry | {"content": "<extra_id_0>"}],
    )
    save_as_version_4(folder, "RobertaTokenizer", mask_token=None)
    size = own.get_vocab_size()
    subject = converted(folder, "t5", size + 1)
    assert ids_of(subject, "the <extra_id_0>") == [0, *own.encode("the").ids, size, 2]


@pytest.mark.parametrize("settings", [{}, {"tokenizer_class": "BartTokenizer"}])
def test_vocab_txt_with_settings_that_do_not_name_berts_class(folder, settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(tokenizers.CHINESE)]
    (folder / "vocab.txt").write_text("\r\n".join(words), encoding="utf-8-sig")
    edit_json(folder / "tokenizer_config.json", do_lower_case=False, **settings)
    assert ids_of(converted(folder, "bart", len(words)), "火星") == [2, 9, 10, 3]


@pytest.mark.parametrize("off", [{"target_lang": None}, {"forced_bos_token_id": None}])
def test_a_marian_model_with_tags_can_be_used_without_one(build, off):
    subject = Subject.converted(*build("marian", tokenizer=tokenizers.marian))
    (best,) = subject.model.search("the road", max_new_tokens=8, **off)
    ids = subject.tokenizer("the road").input_ids
    assert best.token_ids == eager.tokens(subject.eager, ids, max_new_tokens=8)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_model_with_no_tokenizer_takes_ids(folder, precision):
    subject = converted(folder, "t5", 256, precision=precision, min_agreement=0.5)
    assert "--tokenizer" in subject.report.table()
    (best,) = subject.model.search([40, 41, 1], max_new_tokens=6)
    assert best.text == " ".join(map(str, best.token_ids))
    assert "".join(subject.model.stream([40, 41, 1], max_new_tokens=6)) == best.text
    if precision == "fp32":
        subject.assert_matches([[40, 41, 1]], max_new_tokens=6)
    with pytest.raises(runtime.InputError, match="--tokenizer"):
        subject.model.generate("text")
    assert tercet("bench", subject.bundle, "--max-new-tokens", 2).status == 0
    assert tercet("parity", subject.bundle).status == 0


def test_a_tokenizer_can_come_from_elsewhere(tiny, tmp_path, capsys):
    subject = tiny("t5")
    subject.eager.save_pretrained(tmp_path / "step")
    bare = tercet("convert", "t5", tmp_path / "step", "-o", tmp_path / "ids")
    exec(bare.out)
    assert capsys.readouterr().out.split()[0].isdigit()
    flags = ("-o", tmp_path / "text", "--tokenizer", subject.source)
    assert tercet("convert", "t5", tmp_path / "step", *flags).status == 0
    expected = subject.model.generate("the road", max_new_tokens=6)
    assert runtime.generate(tmp_path / "text", "the road", max_new_tokens=6) == expected
    assert tercet("parity", tmp_path / "text").status == 0
    with pytest.raises(CheckpointError, match="has none"):
        convert(
            "t5", tmp_path / "step", tmp_path / "out", Settings(tokenizer=str(tmp_path / "step"))
        )


def test_tokenizer_files_saved_by_windows_or_left_as_pointers(tiny, tmp_path):
    subject = tiny("llama")
    folder = copy_of(subject.source, tmp_path)
    (folder / "tokenizer.model").write_text(LFS_POINTER)  # which tokenizer.json makes needless
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        text = (folder / name).read_text(encoding="utf-8")
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    resaved = Subject.converted(subject.eager, None, folder, save=False)
    chat = [{"role": "user", "content": "Hello"}]
    assert ids_of(resaved, chat) == ids_of(subject, chat)


def test_splitting_special_tokens_is_refused_by_name(tiny, tmp_path):
    folder = copy_of(tiny("gpt2").source, tmp_path)
    edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
    with pytest.raises(UnsupportedError, match="split_special_tokens"):
        convert("auto", folder, tmp_path / "out")
