"""Choosing the tokenizer that a model was trained with.

transformers 5 rebuilds most tokenizers from their vocabulary and a fixed recipe, and drops whatever
else their files say. So the files are followed, unless version 5 saved the checkpoint.
"""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from convert.checkpoint.tokenizers import files
from convert.checkpoint.tokenizers import special_templates as templates
from convert.checkpoint.tokenizers.from_json import from_tokenizer_json
from convert.checkpoint.tokenizers.from_pieces import PieceTokenizer
from convert.checkpoint.tokenizers.probes import probe_texts, vocabulary_texts
from convert.errors import CheckpointError, UnsupportedError, reading
from runtime.text.codecs.tokenizer_json import TOKENIZER_FILE
from runtime.text.spec import Languages, SpecialTemplate

# These leave the text to their SentencePiece model. Others, such as ALBERT's, edit it first.
_PLAIN_PIECES = ("T5", "Llama", "MBart", "Nllb", "Pegasus", "Barthez", "XLMRoberta", "Tokenizers")


@dataclass(frozen=True)
class SourceTokenizer:
    tokenizer: Any  # of transformers, giving the ids that the model was trained on
    target_template: SpecialTemplate
    languages: Languages | None
    authority: str  # the file that it follows, or "transformers"
    own_json: tokenizers.Tokenizer | None  # the tokenizer.json that it follows, loaded apart
    equivalent: Any | None  # version 5's rebuilt tokenizer, if that gives the same ids
    note: str | None


def load_tokenizer(folder: Path, config: Any) -> SourceTokenizer:
    with (
        tempfile.TemporaryDirectory() as temporary,
        reading(f"the tokenizer in {folder}"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", message=".*sacremoses")  # which tokenizing never uses
        copy, is_recent = Path(temporary), files.was_rebuilt_in_training(folder)
        files.copy_repaired(folder, copy)
        rebuilt = _rebuilt(copy, config, folder)
        languages = templates.languages_of(rebuilt)
        file, own = _own_tokenizer(copy, rebuilt, config, is_recent, languages is not None)
        difference = _difference(file, own, rebuilt)
        follows_file = rebuilt is None or not is_recent or _loses_text(rebuilt, own)
        chosen: Any = own if follows_file else rebuilt
        if chosen.split_special_tokens:
            raise UnsupportedError(f"Tercet lacks split_special_tokens, which {folder} sets.")
        is_json = follows_file and file == TOKENIZER_FILE
        followed = "the file" if follows_file else "transformers 5, which saved the checkpoint"
        return SourceTokenizer(
            chosen,
            templates.target_template_of(rebuilt if languages else chosen, languages),
            languages,
            file if follows_file else "transformers",
            tokenizers.Tokenizer.from_file(str(copy / file)) if is_json else None,
            None if difference else rebuilt,
            difference and f"{difference} The bundle follows {followed}.",
        )


def _rebuilt(folder: Path, config: Any, original: Path) -> Any | None:
    """What `AutoTokenizer` gives. None if it cannot rebuild the model in a tokenizer.json."""
    vocabularies, loader = files.vocabulary_files(folder), transformers.AutoTokenizer
    named = files.read_settings(folder).get("tokenizer_class")
    named = named or getattr(config, "tokenizer_class", None) or ""
    if vocabularies == ["vocab.txt"] and (not named or "Bart" in named):
        loader = transformers.BertTokenizer  # the model's own class would ignore the file
    try:
        tokenizer = loader.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception:
        if TOKENIZER_FILE in vocabularies:
            return None
        if vocabularies:
            raise
        tokenizer = None
    # Given no vocabulary, transformers quietly makes a tokenizer that knows no words.
    is_empty = tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1
    if TOKENIZER_FILE not in vocabularies and is_empty:
        raise CheckpointError(
            f"{original} has no tokenizer vocabulary that {named or 'its class'} can read. Save "
            "the tokenizer there with save_pretrained, or name another with --tokenizer."
        )
    return tokenizer


def _own_tokenizer(
    folder: Path, rebuilt: Any, config: Any, is_recent: bool, has_languages: bool
) -> tuple[str, Any]:
    """The file that defines the tokenizer, and a tokenizer that follows it."""
    if rebuilt is not None and not hasattr(rebuilt, "backend_tokenizer"):
        return "transformers", rebuilt  # a Python class, which runs its files as they are
    settings, has_json = files.read_settings(folder), (folder / TOKENIZER_FILE).is_file()
    named = str(settings.get("tokenizer_class") or type(rebuilt).__name__)
    own = rebuilt
    if has_json:
        own = from_tokenizer_json(folder, rebuilt, getattr(config, "vocab_size", 0))
    if has_languages:  # a file holds only the language that was set when it was saved
        own.backend_tokenizer.post_processor = rebuilt.backend_tokenizer.post_processor
    elif not is_recent:
        templates.special_template_as_version_4(own, named, settings, has_json)
    if has_json:
        return TOKENIZER_FILE, own
    pieces = Path(getattr(rebuilt, "vocab_file", None) or "")
    if pieces.suffix == ".model" and type(rebuilt).__name__.startswith(_PLAIN_PIECES):
        return pieces.name, PieceTokenizer(pieces, rebuilt)
    return "transformers", rebuilt


def _difference(file: str, own: Any, rebuilt: Any | None) -> str | None:
    """A sentence with the shortest text to which the two give different ids."""
    if rebuilt is None:
        return f"transformers 5 cannot load the checkpoint's {file}."
    texts = [] if own is rebuilt else probe_texts(own)
    for text in sorted(texts, key=lambda text: (not text.strip(), len(text))):
        if _ids(own, text) != _ids(rebuilt, text):
            return f"transformers 5 and the checkpoint's {file} tokenize {text[:50]!r} differently."
    return None


def _ids(tokenizer: Any, text: str) -> list[int] | None:
    try:
        return list(tokenizer(text)["input_ids"])
    except Exception:  # a model with no unknown token refuses text that it cannot spell
        return None


def _loses_text(rebuilt: Any, own: Any) -> bool:
    """No model can have been trained with a tokenizer that drops most of its own vocabulary."""
    if own is rebuilt:
        return False
    text = " ".join(vocabulary_texts(own))

    def kept(tokenizer: Any) -> int:
        decoded = own.decode(_ids(tokenizer, text) or [], skip_special_tokens=True)
        return len("".join(decoded.split()))

    return kept(rebuilt) < kept(own) / 2
