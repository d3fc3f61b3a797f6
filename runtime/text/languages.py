"""How multilingual models are told which languages to translate between."""

from collections.abc import Mapping
from typing import Any

import msgspec

from runtime.core.errors import OptionError, suggestion
from runtime.core.options import Options
from runtime.text.spec import Languages, SpecialTemplate

UNTAGGED = ""  # as a target language: Marian's source gets no tag

_NO_CODES = "This model has no language codes; leave out source_lang and target_lang."


def language_id(languages: Languages | None, code: str) -> int:
    if languages is None:
        raise OptionError(_NO_CODES)
    bare = code.removeprefix(">>").removesuffix("<<")
    if bare not in languages.ids:
        hint = suggestion(bare, languages.ids)
        raise OptionError(f"Unknown language {code!r}.{hint} `model.languages` lists them.")
    return languages.ids[bare]


def in_language(
    specials: SpecialTemplate, languages: Languages | None, code: str | None
) -> SpecialTemplate:
    """A template with its language token, if it has one, replaced by that of `code`."""
    if not code:
        return specials
    new = language_id(languages, code)
    codes = set(languages.ids.values()) if languages else set()
    before, after = (
        [new if token in codes else token for token in side]
        for side in (specials.before, specials.after)
    )
    return SpecialTemplate(before=before, after=after)


def aim(languages: Languages | None, options: Options, given: Mapping[str, Any]) -> Options:
    """The options with `target_lang` put in the model's own terms."""
    if languages is None:
        if options.source_lang or options.target_lang:
            raise OptionError(_NO_CODES)
        return options
    if languages.target_goes == "source_tag":
        if options.source_lang is not None:
            raise OptionError("This model takes no source_lang, only a target_lang.")
        switched_off = any(
            given.get(x, True) is None for x in ("target_lang", "forced_bos_token_id")
        )
        if switched_off and options.target_lang is None:
            return msgspec.structs.replace(options, target_lang=UNTAGGED)
        return options
    name = {"first_token": "forced_bos_token_id", "start_token": "decoder_start_token_id"}[
        languages.target_goes
    ]
    code = options.target_lang
    if code is None:
        code = {token: known for known, token in languages.ids.items()}.get(getattr(options, name))
        if code is None and name in given:
            return options
        code = code or languages.default_target
        if code is None:
            raise needs_target(languages, f", or {name}=None if it was tuned to need none")
    return msgspec.structs.replace(
        options, **{name: language_id(languages, code), "target_lang": code}
    )


def needs_target(languages: Languages, alternative: str = "") -> OptionError:
    example = next(iter(languages.ids))
    return OptionError(
        f"This model needs a target language. Pass one of `model.languages`, such as "
        f"target_lang={example!r}{alternative}."
    )
