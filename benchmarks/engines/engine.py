"""What the benchmark asks of an engine: texts or audio in, and texts or scores out."""

from dataclasses import dataclass, field
from typing import Any

Options = dict[str, Any]
Command = list[str]

BULK_BATCH = 32  # for peers that leave batching to their caller


@dataclass(frozen=True)
class Setup:
    engine: str
    model: str
    precision: str
    folder: str  # where its converted model is kept
    threads: int
    device: str = "cpu"
    settings: Options = field(default_factory=dict)
    code: str = ""  # the folder that holds another commit of Tercet, for the engine "commit"
    without: tuple[str, ...] = ()  # the optimisations that Tercet switches off


class Engine:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        """The engine's own way to convert the model into `setup.folder`."""
        return []

    def generate(self, texts: list[str], options: Options) -> list[str]:
        raise NotImplementedError

    def transcribe(self, paths: list[str], options: Options) -> list[str]:
        raise NotImplementedError

    def score(self, texts: list[str], targets: list[str]) -> list[float]:
        """The mean log-probability of each target's tokens."""
        raise NotImplementedError

    def forget(self) -> None:
        """Empty any prefix cache, which would otherwise hold the last round's inputs."""

    def close(self) -> None:
        """Stop any process that it started."""


def has_encoder(model: str) -> bool:
    import transformers

    return bool(transformers.AutoConfig.from_pretrained(model).is_encoder_decoder)
