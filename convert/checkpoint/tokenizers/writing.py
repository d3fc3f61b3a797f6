"""Writing a tokenizer into a bundle, in a form that needs no transformers."""

from pathlib import Path
from typing import Any

import msgspec

from convert.checkpoint.tokenizers.from_pieces import PieceTokenizer
from convert.checkpoint.tokenizers.loading import SourceTokenizer
from convert.checkpoint.tokenizers.special_templates import special_template_of
from convert.errors import UnsupportedError
from runtime.text.codecs.sentence_piece import SOURCE_PIECES_FILE, TARGET_PIECES_FILE
from runtime.text.codecs.tokenizer_json import TOKENIZER_FILE
from runtime.text.codecs.vocabulary import VOCABULARY_FILE, AddedToken, Vocabulary
from runtime.text.spec import SpecialTemplate, TokenizerSpec


def write_tokenizer(source: SourceTokenizer | None, folder: Path) -> TokenizerSpec:
    if source is None:
        return TokenizerSpec("none", SpecialTemplate(), SpecialTemplate())
    tokenizer = source.tokenizer
    tidy = bool(tokenizer.clean_up_tokenization_spaces)
    kind: Any
    if hasattr(tokenizer, "backend_tokenizer"):
        kind, backend = "tokenizers", tokenizer.backend_tokenizer
        backend.save(str(folder / TOKENIZER_FILE), pretty=False)
        added = backend.get_added_tokens_decoder()
        special = [token for token, entry in added.items() if entry.special]
        if type(backend.model).__name__ == "BPE":  # transformers leaves BPE text as it is
            tidy &= (
                tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
            )
    else:
        kind, special = _write_python_tokenizer(tokenizer, folder), tokenizer.all_special_ids
        if hasattr(source.equivalent, "backend_tokenizer"):  # for programs in other languages
            source.equivalent.backend_tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)  # type: ignore[union-attr]
    templates = tokenizer.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    control_tokens = getattr(tokenizer, "chat_control_tokens", None)
    return TokenizerSpec(
        kind=kind,
        source_template=special_template_of(tokenizer),
        target_template=source.target_template,
        special_tokens={
            role: token
            for role, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        },
        skipped_ids=sorted(special),
        tidy_spaces=tidy,
        truncate_left=tokenizer.truncation_side == "left",
        chat_template=templates.get("default"),
        languages=source.languages,
        tool_template=templates.get("tool_use"),
        sanitize_control_tokens=bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        chat_control_tokens=None if control_tokens is None else list(control_tokens),
    )


def _write_python_tokenizer(tokenizer: Any, folder: Path) -> str:
    added = {
        entry.content: AddedToken(token, entry.lstrip, entry.rstrip)
        for token, entry in tokenizer.added_tokens_decoder.items()
    }
    vocabulary = Vocabulary(added, unknown=str(tokenizer.unk_token))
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
    if isinstance(tokenizer, PieceTokenizer):
        vocabulary.prefix_space, vocabulary.strips = tokenizer.prefix_space, False
    elif name in ("MarianTokenizer", "M2M100Tokenizer"):
        vocabulary.decodes_apart = sorted(tokenizer.all_special_ids)
    (folder / VOCABULARY_FILE).write_bytes(msgspec.json.encode(vocabulary))
    for model, file in zip(models, (SOURCE_PIECES_FILE, TARGET_PIECES_FILE), strict=False):
        (folder / file).write_bytes(model.serialized_model_proto())
    return "sentencepiece" if models else "bytes"
