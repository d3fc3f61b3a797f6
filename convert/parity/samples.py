"""The text that parity runs on, and the cases cut from it."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from runtime.bundle import Network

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

# Running text, on which a low precision is measured too.
PROSE = (
    "The council voted on Tuesday to close two primary schools, despite a petition signed by more "
    "than four thousand parents. Its leader said that falling birth rates had left no choice.",
    "When water freezes, its molecules settle into an open lattice that takes more room than the "
    "liquid did. That is why ice floats, and why pipes burst in a hard winter.",
    "She had promised herself that she would not look back. But at the top of the hill the bus "
    "slowed, and there was the harbour, the red roof of the cannery, and her mother at the gate.",
    "To make the dough, mix the flour and salt in a large bowl, then rub in the butter until it "
    "looks like breadcrumbs. Add cold water, a spoonful at a time, and let it rest for an hour.",
    "Shares in the airline fell 12 percent after it warned that fuel costs would wipe out this "
    "year's profit. Analysts had expected earnings of about 300 million euros.",
    "Question: A train goes 180 kilometres in two hours. How far does it go in five hours at the "
    "same speed? Answer: It covers 90 kilometres each hour, so it goes 450 kilometres.",
    "translate English to German: Police said that the driver, who was not hurt, had been arrested "
    "at the scene and would appear in court on Friday morning.",
    "translate English to German: Scientists who study the glacier believe it could disappear "
    "within thirty years, leaving the villages below without water in summer.",
    "summarize: The home side led by two goals at half time and seemed certain to win. After the "
    "break their captain was sent off, and the visitors scored three times in twelve minutes.",
    "Thank you for your message. I am sorry that the parcel arrived damaged. If you send us a "
    "photograph of the box, we will post a replacement today or refund the full price.",
    "A hash table stores each value in a slot chosen by its key. Lookups take constant time on "
    "average, but they slow down when many keys fall into the same slot.",
    "The Roman Empire reached its greatest extent in the second century, when it stretched from "
    "Britain to the Persian Gulf and ruled perhaps a fifth of the people in the world.",
)

# Spellings on which tokenizers tend to differ.
AWKWARD = (
    "",
    "  two  spaces,\ta tab\nand a line break ",
    "怎么登上火星？ Привет, мир! مرحبا 🙂 naïve café ﬁn Ⅳ",
    "Don't stop , it 's fine . 3.14 != 2,718",
)

MOST_SAMPLES = 64
# Pairs of source and target lengths. The longest passes the 128 positions that T5 tells apart.
_LENGTHS = ((140, 140), (1, 2), (9, 9), (23, 12), (20, 5))
# A trace can bake in a branch on the length, such as on whole blocks or on a long input.
_TRACED_LENGTHS = ((256, 3), (700, 3))


class Case(NamedTuple):
    source: list[int]  # empty for a decoder-only model
    target: list[int]  # the decoder's input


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
    for source, target in _LENGTHS + _TRACED_LENGTHS * network.one_token_steps:
        source = min(source, network.source_positions or source) if network.has_encoder else 0
        target = min(target, network.target_positions or target) - len(start)
        made.append(Case(list(islice(pool, source)), [*start, *islice(pool, target)]))
    return made


def prose_case(tokenizer: Any, network: Network) -> Case:
    """Running text for both stacks: enough to show which of a layer's inputs are large."""
    ids = readable_ids(tokenizer, " ".join(PROSE[:4]), network, network.target_positions or 128)
    target = [token for token in ids if token < network.vocab_size] or [0]
    return Case(ids[:32] * network.has_encoder, target)
