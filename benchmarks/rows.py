"""The work that engines are timed on."""

from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

OWN_CORPUS = Path(__file__).with_name("corpus.txt")
TRANSLATE = "translate English to German: {}"

T5_SMALL = "google-t5/t5-small"
FLAN_T5_BASE = "google/flan-t5-base"
BART = "facebook/bart-large-cnn"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    count: int
    options: dict[str, Any] = field(default_factory=dict)
    template: str = "{}"
    lines_per_input: int = 1
    bulk: bool = False  # all inputs in one call; otherwise one at a time
    precisions: tuple[str, ...] = ("fp32", "int8")

    @property
    def decoder_only(self) -> bool:
        return self.model == SMOL

    def inputs(self, lines: list[str]) -> list[str]:
        pool = cycle(lines)
        texts = (" ".join(islice(pool, self.lines_per_input)) for _ in range(self.count))
        return [self.template.format(text) for text in texts]


_SENTENCE = {"max_new_tokens": 128}
_ALL = ("fp32", "int8", "int4")

ROWS = (
    Row("t5-small", T5_SMALL, 20, _SENTENCE, TRANSLATE),
    Row("flan-t5-base", FLAN_T5_BASE, 8, _SENTENCE, TRANSLATE),
    Row("t5-small-beams", T5_SMALL, 10, _SENTENCE | {"num_beams": 4}, TRANSLATE),
    Row("bart-summaries", BART, 2, lines_per_input=20),
    Row("t5-small-bulk", T5_SMALL, 384, _SENTENCE, TRANSLATE, bulk=True),
    Row("smollm2-decoding", SMOL, 4, {"max_new_tokens": 64, "min_new_tokens": 64}, precisions=_ALL),
    Row("smollm2-prompts", SMOL, 4, {"max_new_tokens": 1}, lines_per_input=20, precisions=_ALL),
)


def read_corpus(path: Path, skip: int = 0) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line][skip:]
