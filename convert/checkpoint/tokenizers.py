"""A checkpoint's tokenizer, rewritten in a form that needs no transformers."""

import copy
import sys
import warnings
from pathlib import Path
from typing import Any

import msgspec
import transformers

from convert.errors import CheckpointError, UnsupportedError, reading
from runtime.bundle import Frame, Languages, TokenizerSpec
from runtime.text import codecs
from runtime.text.tokenizer import find_frame

_VOCABULARIES = ("tokenizer.json", "*.model", "*.spm", "vocab.json", "vocab.txt")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def load_tokenizer(folder: Path, config: Any) -> Any:
    with reading(f"the tokenizer in {folder}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*sacremoses")  # which tokenizing never uses
        loader = transformers.AutoTokenizer
        names_a_class = (folder / "tokenizer_config.json").is_file() or getattr(
            config, "tokenizer_class", None
        )
        if not names_a_class and (folder / "vocab.txt").is_file():
            loader = transformers.BertTokenizer  # the model's own class would ignore the file
        tokenizer = loader.from_pretrained(folder, config=config, trust_remote_code=False)
    # Given no files, transformers quietly makes a tokenizer that knows no words.
    files = [*tokenizer.vocab_files_names.values()]
    if files and not (
        has_tokenizer(folder) and len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1
    ):
        raise CheckpointError(
            f"{folder} has no tokenizer: expected {' or '.join(files)}. "
            "Save the model's tokenizer there with save_pretrained."
        )
    return tokenizer


def write_tokenizer(original: Any, folder: Path) -> TokenizerSpec:
    tokenizer = original
    languages = _languages(tokenizer)
    if languages is not None and languages.target_goes != "source_tag":
        tokenizer = copy.copy(original)  # a target can be framed only once it has a language
        tokenizer.tgt_lang = languages.default_target or next(iter(languages.ids))
    template = tokenizer.chat_template
    tidy = bool(tokenizer.clean_up_tokenization_spaces)
    kind: Any
    if hasattr(tokenizer, "backend_tokenizer"):
        kind, backend = "tokenizers", tokenizer.backend_tokenizer
        backend.save(str(folder / codecs.TOKENIZER_FILE), pretty=False)
        added = backend.get_added_tokens_decoder()
        skipped = [token for token, entry in added.items() if entry.special]
        if type(backend.model).__name__ == "BPE":  # transformers leaves BPE text as it is
            tidy &= (
                tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
            )
    else:
        kind, skipped = _write_python_tokenizer(tokenizer, folder), tokenizer.all_special_ids
    target_frame = _frame(tokenizer, "text_target")
    if languages is not None and languages.target_goes == "start_token":
        # mBART's labels end in the language, which training then moves to the start.
        codes = set(languages.ids.values())
        target_frame = Frame(after=[token for token in target_frame.after if token not in codes])
    return TokenizerSpec(
        kind=kind,
        source_frame=_frame(tokenizer, "text"),
        target_frame=target_frame,
        special_tokens={
            role: token
            for role, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        },
        skipped_ids=sorted(skipped),
        tidy_spaces=tidy,
        truncate_left=tokenizer.truncation_side == "left",
        chat_template=template.get("default") if isinstance(template, dict) else template,
        languages=languages,
    )


def _write_python_tokenizer(tokenizer: Any, folder: Path) -> str:
    added = {
        entry.content: codecs.AddedToken(token, entry.lstrip, entry.rstrip)
        for token, entry in tokenizer.added_tokens_decoder.items()
    }
    vocabulary = codecs.Vocabulary(added, unknown=str(tokenizer.unk_token))
    name, models = type(tokenizer).__name__, []
    if name == "MarianTokenizer":
        models = [tokenizer.spm_source, tokenizer.spm_target]
        vocabulary.source, vocabulary.reads_tags = tokenizer.encoder, True
        vocabulary.target = tokenizer.target_encoder if tokenizer.separate_vocabs else None
    elif hasattr(tokenizer, "sp_model"):
        models = [tokenizer.sp_model] * 2
        vocabulary.source = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    elif name != "ByT5Tokenizer":
        raise UnsupportedError(
            f"{name} exists only as transformers' Python code, so a bundle cannot carry it. "
            "Tercet takes any tokenizer with a tokenizer.json or a SentencePiece model."
        )
    (folder / codecs.VOCABULARY_FILE).write_bytes(msgspec.json.encode(vocabulary))
    for model, file in zip(
        models, (codecs.SOURCE_PIECES_FILE, codecs.TARGET_PIECES_FILE), strict=False
    ):
        (folder / file).write_bytes(model.serialized_model_proto())
    return "sentencepiece" if models else "bytes"


def _frame(tokenizer: Any, argument: str) -> Frame:
    return find_frame(
        lambda text, framed: tokenizer(**{argument: text}, add_special_tokens=framed)["input_ids"]
    )


def _languages(tokenizer: Any) -> Languages | None:
    name = type(tokenizer).__name__
    if name == "MarianTokenizer":
        tags = [tag for tag in tokenizer.encoder if tag.startswith(">>") and tag.endswith("<<")]
        ids = {tag[2:-2]: tokenizer.encoder[tag] for tag in tags}
        return Languages(ids=ids, target_goes="source_tag") if ids else None
    if name == "M2M100Tokenizer":
        ids = dict(tokenizer.lang_code_to_id)
    elif name in ("NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer"):
        vocabulary = tokenizer.get_vocab()
        stock = sys.modules[type(tokenizer).__module__].FAIRSEQ_LANGUAGE_CODES
        # Fine-tunes add languages of their own, as special tokens of the same form.
        own = [
            token for token in tokenizer.all_special_tokens if token.replace("_", "", 1).isalpha()
        ]
        ids = {code: vocabulary[code] for code in (*stock, *own) if code in vocabulary}
    else:
        return None
    return (
        Languages(
            ids=ids,
            target_goes="start_token" if name == "MBartTokenizer" else "first_token",
            default_target=tokenizer.tgt_lang if tokenizer.tgt_lang in ids else None,
        )
        if ids
        else None
    )
