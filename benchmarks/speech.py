"""Whisper beside faster-whisper, interleaved in one run, and its word error rates."""

import argparse
import csv
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import runtime
from benchmarks.compare import race, show
from benchmarks.engines.engine import Setup
from benchmarks.processes import MODELS, bundle, eager_outputs
from benchmarks.rows import WHISPER, Work
from convert.parity.speech_trials import BUILT_IN_SPEECH
from runtime.backends.resources import default_threads
from runtime.inputs.audio import read_samples
from runtime.jobs.transcripts.places import recordings_in

_RATE = 16_000
_PLAIN = {"language": "en", "temperature": 0.0}
_ENGLISH = [path for path in BUILT_IN_SPEECH if path.stem.startswith("en-")]


def works(clips: Sequence[Path], long: Path) -> dict[str, Work]:
    paths = list(map(str, clips))
    return {
        "clips": Work([paths], _PLAIN, "speech"),
        "clips-beams": Work([paths], _PLAIN | {"num_beams": 5}, "speech"),
        "clips-singly": Work([[path] for path in paths], _PLAIN, "speech"),
        "long-batched": Work([[str(long)]], _PLAIN | {"batched": True}, "speech"),
        "long": Work([[str(long)]], _PLAIN, "speech"),
        "long-words": Work([[str(long)]], _PLAIN | {"word_timestamps": True}, "speech"),
    }


def contestants(model: str, precision: str, work: Work) -> Iterator[tuple[str, Setup]]:
    threads = default_threads()
    yield "tercet", Setup("tercet", model, precision, "", threads)
    for workers in sorted({1, min(threads, len(work.calls[0]))}):
        setup = Setup(
            "faster-whisper", model, precision, "", threads, settings={"workers": workers}
        )
        yield f"faster-whisper, {workers} at once", setup


def own_long_recording() -> Path:
    """The built-in English speech twice over, which takes about two minutes."""
    path = MODELS / "long-speech.wav"
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.concatenate([x for clip in _ENGLISH * 2 for x in read_samples(clip, _RATE)])
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


def word_error_rates(model: str, precisions: Sequence[str], transcripts: Path) -> None:
    """With the default options, and the text normalised as in Whisper's paper."""
    import jiwer
    import transformers

    with transcripts.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    paths = [transcripts.parent / name for name, _ in rows]
    normalise = transformers.WhisperTokenizer.from_pretrained(model).normalize
    said = [normalise(text) for _, text in rows]
    print(f"\nWord error rate over {sum(len(x.split()) for x in said):,} words")
    for precision in precisions:
        with runtime.load(bundle(model, precision), "cpu") as loaded:
            for mode, batched in (("sequential", False), ("batched", True)):
                heard = [normalise(x.text) for x in loaded.transcribe(paths, batched=batched)]
                print(f"  {precision}, {mode}: {jiwer.wer(said, heard):.2%}", flush=True)


def main() -> None:
    names = list(works([], Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=WHISPER)
    parser.add_argument("--clips", type=Path, help="a folder of short recordings in English")
    parser.add_argument("--long", type=Path, help="one recording of a few minutes, in English")
    parser.add_argument("--transcripts", type=Path, help="lines of a file's name, a tab, its text")
    parser.add_argument("--rows", nargs="*", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    clips = recordings_in(arguments.clips.resolve()) if arguments.clips else _ENGLISH
    long = arguments.long.resolve() if arguments.long else own_long_recording()
    for name in arguments.rows:
        work = works(clips, long)[name]
        for precision in arguments.precisions:
            entries = list(contestants(arguments.model, precision, work))
            expected = eager_outputs(entries[0][1], work)
            results, _ = race(entries, work, arguments.rounds, expected)
            show(f"{Path(arguments.model).name}, {name}, {precision}", results, len(expected))
    if arguments.transcripts:
        word_error_rates(arguments.model, arguments.precisions, arguments.transcripts)


if __name__ == "__main__":
    main()
