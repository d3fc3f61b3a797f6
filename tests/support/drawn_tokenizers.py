"""Random tokenizers, saved as transformers 4 or 5 does, with their own libraries' answers."""

import json
from collections.abc import Callable
from typing import NamedTuple

import sentencepiece
import tokenizers
import transformers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors, trainers

from convert.parity.samples import SAMPLES
from tests.support.files import edit_json
from tests.support.tokenizers import pieces_model

ROLES = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
CLASSES = {
    "t5": "T5Tokenizer",
    "bart": "BartTokenizer",
    "gpt2": "GPT2Tokenizer",
    "llama": "LlamaTokenizer",
    "qwen2": "Qwen2Tokenizer",
}
LINES = (*SAMPLES, "Привет, мир! 今天天气很好。", "안녕하세요 세계 Größe")


class Drawn(NamedTuple):
    kind: str
    size: int
    encode: Callable[[str], list[int]]  # with its special tokens
    decode: Callable[[list[int]], str]  # without them


def save_as_version_4(folder, class_name, **settings):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=class_name, **settings)


def draw_json(rng, folder, version):
    is_bpe, style = rng.random() < 0.5, rng.choice(["metaspace", "metaspace", "bytes", "words"])
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE(unk_token="<unk>", fuse_unk=rng.random() < 0.5)
        if is_bpe
        else tokenizers.models.Unigram()
    )
    steps = [
        rng.choice([normalizers.NFKC(), normalizers.NFD(), normalizers.NFC()]),
        normalizers.Lowercase(),
        normalizers.StripAccents(),
        normalizers.Replace(Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]
    own.normalizer = normalizers.Sequence([step for step in steps if rng.random() < 0.4])
    scheme = rng.choice(["always", "first", "never"])
    splitter, own.decoder = {
        "metaspace": (
            pre_tokenizers.Metaspace(prepend_scheme=scheme),
            decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)]),
        ),
        "bytes": (pre_tokenizers.ByteLevel(rng.random() < 0.5), decoders.ByteLevel()),
        "words": (pre_tokenizers.Whitespace(), None),
    }[style]
    more = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Punctuation()]
    own.pre_tokenizer = pre_tokenizers.Sequence([splitter, *rng.sample(more, rng.randint(0, 2))])
    special = rng.sample([*ROLES.values(), "<sep>"], 5)
    early, common = special[: rng.randint(1, 5)], {"vocab_size": 330, "show_progress": False}
    common["special_tokens"] = list(dict.fromkeys([*early, "<unk>"]))
    if style == "bytes":
        common["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    trainer = (
        trainers.BpeTrainer(**common)
        if is_bpe
        else trainers.UnigramTrainer(unk_token="<unk>", **common)
    )
    own.train_from_iterator(LINES, trainer)
    if style == "metaspace" and rng.random() < 0.5:
        own = _with_byte_fallback(own)
    own.add_special_tokens(special)
    template = rng.choice(["$A", "$A </s>", "<s> $A", "<s> $A </s>"])
    ids = [(token, own.token_to_id(token)) for token in ("<s>", "</s>")]
    own.post_processor = processors.TemplateProcessing(single=template, special_tokens=ids)
    kind = rng.choice(list(CLASSES))
    if version == 5:
        transformers.TokenizersBackend(tokenizer_object=own, **ROLES).save_pretrained(folder)
    else:
        own.save(str(folder / "tokenizer.json"))
        save_as_version_4(folder, CLASSES[kind] + rng.choice(["", "Fast"]), extra_ids=0, **ROLES)
    return Drawn(kind, own.get_vocab_size(), lambda text: own.encode(text).ids, own.decode)


def _with_byte_fallback(own):
    content = json.loads(own.to_str())
    model, pieces = content["model"], [f"<0x{byte:02X}>" for byte in range(256)]
    model["byte_fallback"] = True
    if model["type"] == "BPE":
        model["vocab"] |= {piece: len(model["vocab"]) + at for at, piece in enumerate(pieces)}
    else:
        model["vocab"] += [[piece, 0.0] for piece in pieces]
    return tokenizers.Tokenizer.from_str(json.dumps(content))


def draw_pieces(rng, folder, version):
    kind, has_bytes = rng.choice(["t5", "llama"]), rng.random() < 0.5
    order = dict(
        zip(("pad_id", "eos_id", "unk_id", "bos_id"), rng.sample(range(4), 4), strict=True)
    )
    model = pieces_model(
        220 + 256 * has_bytes,
        LINES,
        model_type=rng.choice(["unigram", "bpe"]),
        byte_fallback=has_bytes,
        normalization_rule_name=rng.choice(["nmt_nfkc", "nmt_nfkc_cf", "identity"]),
        split_digits=rng.random() < 0.5,
        add_dummy_prefix=rng.random() < 0.8,
        remove_extra_whitespaces=rng.random() < 0.5,
        user_defined_symbols=rng.choice(["", "<sep>"]),
        **order,
    )
    (folder / ("spiece.model" if kind == "t5" else "tokenizer.model")).write_bytes(model)
    save_as_version_4(folder, CLASSES[kind], extra_ids=rng.choice([0, 3]), **ROLES)
    own = sentencepiece.SentencePieceProcessor(model_proto=model)
    if version == 5:  # a fine-tune in version 5 is trained with, and saves, its rebuilt tokenizer
        getattr(transformers, CLASSES[kind]).from_pretrained(folder).save_pretrained(folder)
        saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return Drawn(kind, saved.get_vocab_size(), lambda x: saved.encode(x).ids, saved.decode)
    return Drawn(
        kind,
        len(own) + 3,
        lambda text: own.encode(text, add_bos=kind == "llama", add_eos=kind == "t5"),
        lambda ids: own.decode([x for x in ids if not own.is_unknown(x)]),
    )
