"""The work that engines are timed on."""

from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

OWN_CORPUS = Path(__file__).with_name("corpus.txt")
TRANSLATE = "translate English to German: {}"

T5_SMALL = "google-t5/t5-small"
FLAN_T5_BASE = "google/flan-t5-base"
BART = "facebook/bart-large-cnn"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SYSTEM_SENTENCES = 30


class Work(NamedTuple):
    calls: list[list[str]]
    options: dict[str, Any]
    chat: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    count: int
    options: dict[str, Any] = field(default_factory=dict)
    template: str = "{}"
    lines_per_input: int = 1
    bulk: bool = False  # all inputs in one call; otherwise one at a time
    chat: bool = False  # each input is a user's turn, and follows the answers so far
    precisions: tuple[str, ...] = ("fp32", "int8")

    @property
    def decoder_only(self) -> bool:
        return self.model == SMOL

    def inputs(self, lines: list[str]) -> list[str]:
        pool = cycle(lines)
        texts = (" ".join(islice(pool, self.lines_per_input)) for _ in range(self.count))
        if not self.chat:
            return [self.template.format(text) for text in texts]
        # SmolLM2's chat template, written out, so that every engine gets the same text.
        system = "<|im_start|>system\n" + " ".join(islice(pool, _SYSTEM_SENTENCES))
        turn = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
        first, *rest = map(turn.format, texts)
        return [system + first, *rest]

    def work(self, lines: list[str]) -> Work:
        inputs = self.inputs(lines)
        return Work([inputs] if self.bulk else [[text] for text in inputs], self.options, self.chat)


_SENTENCE = {"max_new_tokens": 128}
_ANSWER = {"max_new_tokens": 32, "min_new_tokens": 32}
_ALL = ("fp32", "int8", "int4")

ROWS = (
    Row("t5-small", T5_SMALL, 20, _SENTENCE, TRANSLATE),
    Row("flan-t5-base", FLAN_T5_BASE, 8, _SENTENCE, TRANSLATE),
    Row("t5-small-beams", T5_SMALL, 10, _SENTENCE | {"num_beams": 4}, TRANSLATE),
    Row("bart-summaries", BART, 2, lines_per_input=20),
    Row("t5-small-bulk", T5_SMALL, 384, _SENTENCE, TRANSLATE, bulk=True),
    Row("smollm2-decoding", SMOL, 4, {"max_new_tokens": 64, "min_new_tokens": 64}, precisions=_ALL),
    Row("smollm2-prompts", SMOL, 4, {"max_new_tokens": 1}, lines_per_input=20, precisions=_ALL),
    Row("smollm2-chat", SMOL, 6, _ANSWER, chat=True, precisions=_ALL),
)


def read_corpus(path: Path, skip: int = 0) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line][skip:]
