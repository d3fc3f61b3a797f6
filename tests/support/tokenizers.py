"""Small tokenizers of each kind, trained on a few lines."""

import io
import json
import random
from functools import cache

import sentencepiece
import tokenizers
import transformers

from convert.parity.samples import SAMPLES

CHINESE = "怎么登上火星？今天天气很好。"
TEXT = [*SAMPLES, CHINESE, "Привет, мир! 🙂"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@cache
def pieces_model(size=200, lines=tuple(TEXT), **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=size,
        character_coverage=1.0,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


def t5_pieces():
    return pieces_model(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)


def pieces_of(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [processor.id_to_piece(index) for index in range(len(processor))]


def t5(folder):
    (folder / "spiece.model").write_bytes(t5_pieces())
    return transformers.T5Tokenizer.from_pretrained(folder, extra_ids=4)


def byt5(folder):
    return transformers.ByT5Tokenizer(extra_ids=4)


def byte_level(folder, size=320, framed=False):
    """Ids 0 to 3 are <s>, <pad>, </s> and <unk>, as in BART."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(SAMPLES, trainer)
    if framed:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=CHAT_TEMPLATE,
    )


def bart(folder):
    return byte_level(folder, framed=True)


def llama(folder):
    """Llama 2's kind: SentencePiece BPE that falls back on bytes, here for all of Chinese."""
    model = pieces_model(
        400, SAMPLES, model_type="bpe", byte_fallback=True, normalization_rule_name="identity"
    )
    (folder / "tokenizer.model").write_bytes(model)
    return transformers.LlamaTokenizer.from_pretrained(
        folder, add_bos_token=True, chat_template=CHAT_TEMPLATE
    )


def marian(folder, tags=(">>pt<<", ">>es<<"), separate=False):
    """The ids are shuffled, and so differ from SentencePiece's own."""
    models = {"source": pieces_model(180), "target": pieces_model(220)}

    def write_vocabulary(name, sides):
        pieces = sorted({piece for side in sides for piece in pieces_of(models[side])})
        pieces = [piece for piece in [*pieces, *tags] if piece not in ("<s>", "</s>", "<unk>")]
        random.Random(name).shuffle(pieces)
        ordered = ["<s>", "<pad>", "</s>", "<unk>", *pieces]
        (folder / name).write_text(json.dumps({piece: i for i, piece in enumerate(ordered)}))
        return str(folder / name)

    for side, model in models.items():
        (folder / f"{side}.spm").write_bytes(model)
    return transformers.MarianTokenizer(
        str(folder / "source.spm"),
        str(folder / "target.spm"),
        write_vocabulary("vocab.json", ["source"] if separate else models),
        write_vocabulary("target_vocab.json", ["target"]) if separate else None,
        separate_vocabs=separate,
    )


def m2m100(folder):
    pieces = [piece for piece in pieces_of(pieces_model()) if not piece.startswith("<")]
    ordered = ["<s>", "<pad>", "</s>", "<unk>", *reversed(pieces)]
    (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(ordered)}))
    (folder / "sentencepiece.bpe.model").write_bytes(pieces_model())
    return transformers.M2M100Tokenizer(
        str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model")
    )


def _fairseq(folder, kind, **settings):
    (folder / "sentencepiece.bpe.model").write_bytes(pieces_model(**settings))
    return kind.from_pretrained(folder)


def nllb(folder):
    tokenizer = _fairseq(folder, transformers.NllbTokenizer, model_type="bpe")
    codes = ["eng_Latn", "deu_Latn", "fra_Latn", "zho_Hans"]
    tokenizer.add_special_tokens({"extra_special_tokens": codes})
    return tokenizer


def mbart(folder):
    return _fairseq(folder, transformers.MBartTokenizer)


def mbart50(folder):
    return _fairseq(folder, transformers.MBart50Tokenizer)
