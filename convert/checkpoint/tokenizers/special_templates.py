"""The special tokens and language codes that a transformers tokenizer puts around a text."""

import copy
import sys
from typing import Any

from convert.checkpoint.tokenizers.probes import vocabulary_ids
from runtime.text.spec import Languages, SpecialTemplate
from runtime.text.tokenizer import find_special_template

# What these classes added in version 4. Without a tokenizer.json, version 5 adds nothing.
_VERSION_4_FRAMES = {
    "Llama": {"add_bos_token": True},
    "CodeLlama": {"add_bos_token": True},
    "Blenderbot": {"add_eos_token": True},
    "Barthez": {"add_bos_token": True, "add_eos_token": True},
}


def special_template_as_version_4(
    tokenizer: Any, class_name: str, settings: dict[str, Any], has_json: bool
) -> None:
    family = class_name.partition("Tokenizer")[0]
    wanted = {} if has_json else _VERSION_4_FRAMES.get(family, {})
    if family.endswith("Llama"):  # whose settings overruled even a tokenizer.json
        wanted = wanted | settings
    if not wanted:
        return
    specials = special_template_of(tokenizer)
    now = {"add_bos_token": bool(specials.before), "add_eos_token": bool(specials.after)}
    if any(wanted.get(name, value) != value for name, value in now.items()):
        for name, value in now.items():
            setattr(tokenizer, name, wanted.get(name, value))


def special_template_of(tokenizer: Any, argument: str = "text") -> SpecialTemplate:
    def encode(text: str, with_specials: bool) -> list[int]:
        return list(tokenizer(**{argument: text}, add_special_tokens=with_specials)["input_ids"])

    # The vocabulary may have no Latin letters, and no unknown token for them either.
    first_run = next(iter(vocabulary_ids(tokenizer)), [])
    return find_special_template(encode, tokenizer.decode(first_run) or "a b")


def target_template_of(tokenizer: Any, languages: Languages | None) -> SpecialTemplate:
    if languages is not None and languages.target_goes != "source_tag":
        tokenizer = copy.copy(tokenizer)  # a target's special tokens depend on its language
        tokenizer.tgt_lang = languages.default_target or next(iter(languages.ids))
    specials = special_template_of(tokenizer, "text_target")
    if languages is not None and languages.target_goes == "start_token":
        # mBART's labels end in the language, which training then moves to the start.
        return SpecialTemplate(
            after=[token for token in specials.after if token not in languages.ids.values()]
        )
    return specials


def languages_of(tokenizer: Any) -> Languages | None:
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
