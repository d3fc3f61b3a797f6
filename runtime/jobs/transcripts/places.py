"""Finding the recordings that a command names, and the file for each one's transcript."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from runtime.core.errors import InputError, OptionError
from runtime.inputs.audio import AUDIO_SUFFIXES
from runtime.jobs.transcripts.formats import OutputFormat, format_of

STANDARD_STREAM = Path("-")


def recordings_in(folder: Path) -> list[Path]:
    """At any depth, less hidden files and folders."""
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in AUDIO_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(f"{folder} holds no audio or video files.")
    return found


def named_recordings(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each recording, with its name inside the folder that was given, or else its bare name."""
    named: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            named |= {x: x.relative_to(path) for x in recordings_in(path)}
        else:
            named.setdefault(path, Path(path.name))
    return named


def choose_outputs(
    named: dict[Path, Path], output: Path | None, format: OutputFormat, is_one_file: bool
) -> dict[Path, Path] | None:
    """Each recording's file, or None for standard output."""
    if output is None or output == STANDARD_STREAM:
        if len(named) > 1 and format in ("srt", "vtt"):
            raise OptionError(
                "Each recording needs its own subtitles. Name a folder with --output."
            )
        return None
    if STANDARD_STREAM in named:
        raise OptionError("Standard input is transcribed to standard output. Leave out --output.")
    if output.is_dir() or not (output.exists() or format_of(output)):
        return _outputs_in(output, named, format)
    if output.exists() and not output.is_file():
        raise OptionError(f"--output must name a regular file or a folder, not {output}.")
    if not is_one_file:
        raise OptionError(f"For several recordings, --output takes a folder, not {output}.")
    return dict.fromkeys(named, output)


def _outputs_in(folder: Path, named: dict[Path, Path], suffix: str) -> dict[Path, Path]:
    """talk.mp3 gets talk.srt, or talk.mp3.srt if there is a talk.wav too."""
    stems = Counter(_folded(name.with_suffix("")) for name in named.values())
    outputs: dict[Path, Path] = {}
    owners: dict[str, Path] = {}
    for path, name in named.items():
        stem = name.with_suffix("") if stems[_folded(name.with_suffix(""))] == 1 else name
        outputs[path] = folder / f"{stem}.{suffix}"
        if (other := owners.setdefault(_folded(outputs[path]), path)) != path:
            raise InputError(
                f"{other} and {path} would both be written to {outputs[path]}. Give the folder "
                "that holds both, or transcribe them into different folders."
            )
    return outputs


def _folded(path: Path) -> str:
    """Some file systems do not tell upper case from lower."""
    return str(path).casefold()
