"""The text that parity runs on, and the cases cut from it."""

import random
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from convert.case import Case
from runtime.bundle.manifest import Network
from runtime.core.errors import InputError, brief
from runtime.inputs.forms import Input, is_token_ids, token_ids
from runtime.text.chat.messages import normalise

if TYPE_CHECKING:  # the command line imports this module before it needs torch
    from convert.checkpoint.tokenizers.loading import SourceTokenizer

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

_RUNNING_TEXT = " ".join(PROSE[:4])

MOST_SAMPLES = 64
# Pairs of source and target lengths. The longest passes the 128 positions that T5 tells apart.
_LENGTHS = ((140, 140), (1, 2), (9, 9), (23, 12), (20, 5))
# A trace can bake in a branch on the length, such as on whole blocks or on a long input.
_TRACED_LENGTHS = ((256, 3), (700, 3))
PAST_THE_WINDOW = 128  # tokens


class Inputs:
    """Samples as the ids that the checkpoint's own tokenizer gives them, sized for its network."""

    def __init__(
        self, source: "SourceTokenizer | None", network: Network, start: list[int]
    ) -> None:
        self._tokenizer = None if source is None else source.tokenizer
        self._network = network
        self._start = start if network.has_encoder else []
        self._shared_size = min(network.vocab_size, network.source_vocab_size or network.vocab_size)

    def prompt(self, item: Input, most: int) -> list[int]:
        """An input's ids, less any that the model lacks, cut to leave room for an output."""
        network = self._network
        size = network.source_vocab_size or network.vocab_size
        positions = network.source_positions if network.has_encoder else network.target_positions
        ids = [token for token in self._ids(item) if 0 <= token < size]
        return ids[: min(most, max(1, positions // 2) if positions else most)] or [0]

    def cases(self, items: Sequence[Input]) -> list[Case]:
        """Inputs of several lengths, made of the tokens of `items`."""
        return self._cut(items, _LENGTHS + _TRACED_LENGTHS * self._network.one_token_steps)

    def long_case(self, items: Sequence[Input], reach: int, covered: int) -> Case | None:
        """One longer than `reach`. None if `covered` tokens pass that, or no input can."""
        if reach + 8 <= covered or reach >= (self._network.target_positions or reach + 1):
            return None
        return self._cut(items, [(reach + PAST_THE_WINDOW,) * 2])[0]

    def prose_case(self) -> Case:
        """Running text for both stacks: enough to show which of a layer's inputs are large."""
        network = self._network
        ids = self.prompt(_RUNNING_TEXT, network.target_positions or 128)
        target = [token for token in ids if token < network.vocab_size] or [0]
        return Case(ids[:32] * network.has_encoder, target)

    def _cut(self, items: Sequence[Input], lengths: Sequence[Sequence[int]]) -> list[Case]:
        network, pad = self._network, getattr(self._tokenizer, "pad_token_id", None)
        words = [token for item in items for token in self._ids(item) if token != pad]
        pool = cycle([token for token in words if 0 <= token < self._shared_size] or [0])
        made = []
        for source, target in lengths:
            source = min(source, network.source_positions or source) if network.has_encoder else 0
            target = min(target, network.target_positions or target) - len(self._start)
            made.append(Case(list(islice(pool, source)), [*self._start, *islice(pool, target)]))
        return made

    def _ids(self, item: Any) -> list[int]:
        if is_token_ids(item):
            return token_ids(item)
        if item in (*SAMPLES, *PROSE, _RUNNING_TEXT):
            return self._built_in(item)
        if self._tokenizer is None:
            raise InputError(
                "The samples hold text, and the checkpoint has no tokenizer. "
                "Give lists of token ids in a JSONL file, or name a tokenizer with --tokenizer."
            )
        try:
            if isinstance(item, str):
                return list(self._tokenizer.encode(item))
            chat = normalise(item, self._tokenizer.get_chat_template())
            asks = chat[-1]["role"] != "assistant"
            return list(
                self._tokenizer.apply_chat_template(
                    chat, add_generation_prompt=asks, return_dict=False
                )
            )
        except Exception as error:  # from transformers, `tokenizers` or the template
            raise InputError(f"The tokenizer refuses a sample: {brief(error)}") from error

    def _built_in(self, text: str) -> list[int]:
        """Seeded random ids stand in for text that the model cannot read."""
        tokenizer, words = self._tokenizer, len(text.split())
        if tokenizer is not None:
            with suppress(Exception):  # it has no unknown token, and refuses the text
                ids = list(tokenizer.encode(text))
                if len(ids) - ids.count(tokenizer.unk_token_id) >= words:
                    return ids
        return random.Random(text).choices(range(self._shared_size), k=words)
