"""The work that engines are timed on."""

from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

OWN_CORPUS = Path(__file__).with_name("corpus.txt")
TRANSLATE = "translate English to German: {}"

T5_SMALL = "google-t5/t5-small"
FLAN_T5_BASE = "google/flan-t5-base"
BART = "facebook/bart-large-cnn"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-base"

# Sizes that people deploy, with random weights. `random_models.DEPLOYED` describes them.
RANDOM = "random-"
MARIAN, NLLB, LLAMA = (RANDOM + size for size in ("marian", "nllb-600m", "llama-1b"))

_SYSTEM_SENTENCES = 30

# In a chat, each input follows the answers so far. In speech, each is the path of a recording.
Kind = Literal["generation", "chat", "scoring", "speech"]
Output = str | float  # a text, or a target's mean log-probability


class Work(NamedTuple):
    calls: list[list[str]]
    options: dict[str, Any]
    kind: Kind = "generation"
    clients: int = 1  # threads that share the calls

    def warm_up(self) -> "Work":
        """Enough to load an engine, and to start its threads."""
        return self._replace(calls=[self.calls[-1][:16]])


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    count: int
    options: dict[str, Any] = field(default_factory=dict)
    template: str = "{}"
    lines_per_input: int = 1
    per_call: int = 1
    clients: int = 1
    kind: Kind = "generation"
    precisions: tuple[str, ...] = ("fp32", "int8")

    @property
    def decoder_only(self) -> bool:
        return self.model in (SMOL, LLAMA)

    @property
    def has_random_weights(self) -> bool:
        return self.model.startswith(RANDOM)

    def inputs(self, lines: list[str]) -> list[str]:
        pool = cycle(lines)
        texts = (" ".join(islice(pool, self.lines_per_input)) for _ in range(self.count))
        if self.kind != "chat":
            return [self.template.format(text) for text in texts]
        # SmolLM2's chat template, written out, so that every engine gets the same text.
        system = "<|im_start|>system\n" + " ".join(islice(pool, _SYSTEM_SENTENCES))
        turn = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
        first, *rest = map(turn.format, texts)
        return [system + first, *rest]

    def work(self, lines: list[str]) -> Work:
        inputs = self.inputs(lines)
        calls = [inputs[at : at + self.per_call] for at in range(0, self.count, self.per_call)]
        return Work(calls, self.options, self.kind, self.clients)


def exactly(tokens: int) -> dict[str, Any]:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens}


_SENTENCE = {"max_new_tokens": 128}
_BEAMS = _SENTENCE | {"num_beams": 4}
_CLASSIFY = "Is this text about politics, sport or business? {}"
_ALL = ("fp32", "int8", "int4")

ROWS = (
    Row("t5-small", T5_SMALL, 20, _SENTENCE, TRANSLATE),
    Row("flan-t5-base", FLAN_T5_BASE, 8, _SENTENCE, TRANSLATE),
    Row("t5-small-beams", T5_SMALL, 10, _BEAMS, TRANSLATE),
    Row("bart-summaries", BART, 2, lines_per_input=20),
    Row("t5-small-lists", T5_SMALL, 64, _SENTENCE, TRANSLATE, per_call=16),
    Row("t5-small-bulk", T5_SMALL, 384, _SENTENCE, TRANSLATE, per_call=384),
    Row("t5-small-bulk-beams", T5_SMALL, 128, _BEAMS, TRANSLATE, per_call=128),
    Row("t5-small-scoring", T5_SMALL, 256, per_call=256, kind="scoring"),
    Row("flan-t5-passages", FLAN_T5_BASE, 64, exactly(2), _CLASSIFY, 4, 64, precisions=("int8",)),
    Row("smollm2-decoding", SMOL, 4, exactly(64), precisions=_ALL),
    Row("smollm2-prompts", SMOL, 4, {"max_new_tokens": 1}, lines_per_input=20, precisions=_ALL),
    Row("smollm2-clients", SMOL, 16, exactly(48), clients=8, precisions=_ALL),
    Row("smollm2-chat", SMOL, 6, exactly(32), kind="chat", precisions=_ALL),
    Row("marian", MARIAN, 8, exactly(32) | {"num_beams": 4}),
    Row("marian-bulk", MARIAN, 128, exactly(32), per_call=128),
    Row("nllb-600m", NLLB, 16, exactly(24), per_call=16, precisions=("int8",)),
    Row("llama-1b", LLAMA, 2, exactly(32), lines_per_input=2, precisions=("int8", "int4")),
)


def read_corpus(path: Path, skip: int = 0) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line][skip:]
