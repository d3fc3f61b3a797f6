"""The text that parity runs on, and the cases cut from it."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from runtime.bundle import Network
from runtime.errors import InputError

SAMPLES = (
    "translate English to German: The ferry leaves at seven, so we should pack tonight.",
    "The library on Mill Street will stay open until midnight during the exams, and",
    "summarize: Heavy rain closed the coast road on Monday. Crews cleared two landslides by the "
    "evening, but officials said that the bridge would need a week of repairs.",
    "Answer the question: why do leaves change colour in autumn?",
    "translate English to French: My sister doesn't like coffee, but she sells it for a living.",
    "In 1969, after eight years of work and some $25 billion, the programme reached its goal:",
    "Is this review positive or negative? The soup was cold and the waiter forgot our bread.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "translate English to Romanian: Prices rose by 3.4 percent last year, the bank said.",
    "Write a short note that thanks a neighbour for watering the plants.",
    "Der Zug nach Hamburg fährt heute von Gleis 5 ab, etwa zehn Minuten später als geplant.",
    "translate English to German: The committee has postponed its vote until the new year.",
)

# Spellings on which tokenizers tend to differ.
AWKWARD = (
    "",
    "  two  spaces,\ta tab\nand a line break ",
    "怎么登上火星？ Привет, мир! مرحبا 🙂 naïve café ﬁn Ⅳ",
    "Don't stop , it 's fine . 3.14 != 2,718",
)

_MOST_SAMPLES = 64
# Pairs of source and target lengths. The longest passes the 128 positions that T5 tells apart.
_LENGTHS = ((140, 140), (1, 2), (9, 9), (23, 12), (20, 5))


class Case(NamedTuple):
    source: list[int]  # empty for a decoder-only model
    target: list[int]  # the decoder's input


def read_samples(path: Path) -> tuple[str, ...]:
    """One text on each line, evenly thinned to a bounded number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{path} has no text. Give one sample on each line.")
    return tuple(lines[:: -(-len(lines) // _MOST_SAMPLES)])


def readable_ids(tokenizer: Any, text: str, network: Network, most: int) -> list[int]:
    """A text's ids, less any that the model lacks, short enough to leave room for an output."""
    size = network.source_vocab_size or network.vocab_size
    ids = [token for token in tokenizer(text)["input_ids"] if token < size]
    positions = network.source_positions if network.has_encoder else network.target_positions
    return ids[: min(most, max(1, positions // 2) if positions else most)] or [0]


def cases(tokenizer: Any, texts: Sequence[str], network: Network, start: list[int]) -> list[Case]:
    """Inputs of several lengths, made of the tokens of `texts`."""
    size = min(network.vocab_size, network.source_vocab_size or network.vocab_size)
    words = [token for text in texts for token in tokenizer(text)["input_ids"] if token < size]
    pool = cycle([token for token in words if token != tokenizer.pad_token_id] or [0])
    made = []
    for source, target in _LENGTHS:
        source = min(source, network.source_positions or source) if network.has_encoder else 0
        target = min(target, network.target_positions or target) - len(start)
        made.append(Case(list(islice(pool, source)), [*start, *islice(pool, target)]))
    return made
