"""Whisper's peers: faster-whisper, and eager mode as the reference."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.engines.ctranslate2 import COMPUTE_TYPES, CTranslate2
from benchmarks.engines.engine import Command, Engine, Options, Setup

_RATE = 16_000


class FasterWhisper(Engine):
    def __init__(self, setup: Setup) -> None:
        import faster_whisper

        super().__init__(setup)
        self._workers = setup.settings.get("workers", 1)
        self._model = faster_whisper.WhisperModel(
            setup.folder,
            setup.device,
            compute_type=COMPUTE_TYPES[setup.precision],
            cpu_threads=setup.threads // self._workers,
            num_workers=self._workers,
        )
        self._batched = faster_whisper.BatchedInferencePipeline(self._model)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        (command,) = CTranslate2.conversion(setup, python)
        return [[*command, "--copy_files", "tokenizer.json", "preprocessor_config.json"]]

    def transcribe(self, paths: list[str], options: Options) -> list[str]:
        def text_of(path: str) -> str:
            segments, _ = (self._batched if options.get("batched") else self._model).transcribe(
                path,
                language=options["language"],
                beam_size=options.get("num_beams", 1),
                temperature=options["temperature"],
                word_timestamps=options.get("word_timestamps", False),
                condition_on_previous_text=False,
            )
            return "".join(segment.text for segment in segments).strip()

        with ThreadPoolExecutor(self._workers) as pool:
            return list(pool.map(text_of, paths))


class EagerWhisper(Engine):
    def __init__(self, setup: Setup) -> None:
        import torch
        import transformers

        super().__init__(setup)
        torch.set_num_threads(setup.threads)
        self._processor = transformers.AutoProcessor.from_pretrained(setup.model)
        loader = transformers.AutoModelForSpeechSeq2Seq
        self._model = loader.from_pretrained(setup.model, dtype="float32", use_kernels=False)

    def transcribe(self, paths: list[str], options: Options) -> list[str]:
        """Always sequential."""
        own = {x: y for x, y in options.items() if x not in ("batched", "word_timestamps")}
        thresholds = {"logprob_threshold": -1.0, "no_speech_threshold": 0.6}
        return [self._text_of(Path(path), own | thresholds) for path in paths]

    def _text_of(self, path: Path, options: Options) -> str:
        import numpy as np
        import torch

        from convert.parity.speech_reference import spectrogram
        from runtime.inputs.audio import read_samples

        samples = np.concatenate(list(read_samples(path, _RATE)))
        features = torch.from_numpy(spectrogram(self._processor.feature_extractor, samples))
        ids = self._model.generate(features[None], return_timestamps=True, **options)
        return str(self._processor.decode(ids[0], skip_special_tokens=True)).strip()
