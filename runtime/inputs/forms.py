"""The forms in which callers give inputs and options, brought to one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from runtime.core import limits
from runtime.core.errors import InputError, OptionError
from runtime.core.options import unwrap

Input = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids or chat messages

_PER_INPUT = ("source_lang", "target_lang", "target_prefix")


def listed(inputs: Any) -> tuple[list[Any], bool]:
    """The inputs as a list, and whether the caller gave just one, outside a list."""
    inputs = unwrap(inputs)
    if isinstance(inputs, str):
        return [inputs], True
    if isinstance(inputs, Mapping | bytes | set) or not isinstance(inputs, Iterable):
        raise InputError(
            f"Expected text, token ids, messages or a list of them, not {type(inputs).__name__}."
        )
    items = list(inputs)
    if items and (isinstance(items[0], Integral) or is_chat(items)):
        return [items], True
    if len(items) > limits.MAX_QUEUED_INPUTS:
        raise InputError(
            f"{len(items):,} inputs exceed the limit of {limits.MAX_QUEUED_INPUTS:,}. "
            "Send them in parts."
        )
    return [unwrap(item) for item in items], False


def options_per_input(given: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Each input's own options: a list of languages, prefixes or masks is dealt out."""
    own: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in (*_PER_INPUT, "attention_mask"):
        value = unwrap(given.get(name))
        if isinstance(value, list | tuple) and value and not isinstance(value[0], Integral):
            if len(value) != count:
                raise OptionError(f"{name} has {len(value)} entries for {count} inputs.")
            for options, entry in zip(own, value, strict=True):
                options[name] = entry
        elif name == "attention_mask" and value is not None:
            for options in own:
                options[name] = value
    return own


@contextmanager
def naming_input(index: int, count: int) -> Iterator[None]:
    """Where a call has several inputs, an error about one of them says which."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise InputError(f"Input {index}: {error}") from None


def is_chat(item: Any) -> bool:
    """A message is a mapping, or an object such as OpenAI's client returns."""
    first = item[0] if isinstance(item, list | tuple) and item else None
    return isinstance(first, Mapping) or hasattr(first, "role")


def is_token_ids(item: Any) -> bool:
    return not isinstance(item, str) and not is_chat(item)


def token_ids(item: Any) -> list[int]:
    if not isinstance(item, list | tuple) or not all(isinstance(x, Integral) for x in item):
        kind = type(item).__name__
        raise InputError(f"Expected text, a list of token ids or chat messages, not this {kind}.")
    return [int(token) for token in item]


def unpadded(ids: list[int], mask: Any, pad: int | None, ends: Sequence[int]) -> list[int]:
    """The ids that `mask` keeps. Without one, padding would be read as text, so it is refused."""
    if mask is None:
        # One end token is no padding, even where the two share an id.
        tail = [pad, pad] if pad in ends else [pad]
        if ids[-len(tail) :] == tail:
            raise InputError(f"The ids end in padding ({pad}). Pass their attention_mask too.")
        return ids
    mask = unwrap(mask)
    if not isinstance(mask, list | tuple) or len(mask) != len(ids):
        raise InputError(f"attention_mask needs one entry for each of the {len(ids)} ids.")
    kept = [index for index, flag in enumerate(mask) if flag]
    if kept and kept[-1] - kept[0] + 1 != len(kept):
        raise InputError("attention_mask may hide only padding at the start or end of the ids.")
    return [ids[index] for index in kept]


def check_characters(text: str) -> None:
    if len(text) > limits.MAX_INPUT_CHARACTERS:
        raise InputError(
            f"The text has {len(text):,} characters, over the limit of "
            f"{limits.MAX_INPUT_CHARACTERS:,}. Shorten it, or pass truncate=True."
        )
