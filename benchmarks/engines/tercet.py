"""Tercet as it is in this folder, or at another commit."""

import sys
from pathlib import Path
from statistics import fmean

from benchmarks.engines.engine import Command, Engine, Options, Setup
from benchmarks.rows import RANDOM


class Tercet(Engine):
    def __init__(self, setup: Setup) -> None:
        import runtime

        super().__init__(setup)
        self._is_first_release = runtime.__version__ == "0.1.0"  # with no switches or prefix cache
        if self._is_first_release:
            self._model = runtime.load(setup.folder, setup.device, setup.threads)
            return
        from runtime.bundle.folder import Bundle
        from runtime.core.optimizations import Optimizations
        from runtime.loading import load_unverified

        switches = Optimizations(**dict.fromkeys(setup.without, False))
        bundle = Bundle.open(setup.folder)
        self._model = load_unverified(bundle, setup.device, setup.threads, None, switches)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        flags = [f"--{name}={value}" for name, value in setup.settings.items()]
        if Path(setup.model).name.startswith(RANDOM):  # the gate's limits are for trained models
            flags += ["--max-kl=100", "--min-agreement=0"]
        command = [python, "-m", "convert", "auto", setup.model, "-o", setup.folder]
        return [[*command, "--precision", setup.precision, *flags]]

    def generate(self, texts: list[str], options: Options) -> list[str]:
        # As the peers decode, so that texts can be compared. Version 0.1.0 always does.
        skipping = {} if self._is_first_release else {"skip_special_tokens": True}
        return list(self._model.generate(texts, **skipping, **options))

    def transcribe(self, paths: list[str], options: Options) -> list[str]:
        return [transcript.text for transcript in self._model.transcribe(paths, **options)]

    def score(self, texts: list[str], targets: list[str]) -> list[float]:
        return [fmean(log_probs) for log_probs in self._model.score(texts, targets)]

    def forget(self) -> None:
        if not self._is_first_release:
            self._model.scheduler.backend.expire(0)


class Commit(Tercet):
    def __init__(self, setup: Setup) -> None:
        sys.path.insert(0, setup.code)
        super().__init__(setup)
        assert Path(str(sys.modules["runtime"].__file__)).is_relative_to(setup.code)
