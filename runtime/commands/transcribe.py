"""`tercet transcribe`."""

import sys
from collections import deque
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from runtime.commands.flags import (
    SPEECH_FLAGS,
    Device,
    Threads,
    decoding_flags,
    option,
    options_from,
)
from runtime.commands.generate import SOME_FAILED_STATUS
from runtime.commands.models import CacheBytes, Others, Weights, open_model
from runtime.core.errors import OptionError
from runtime.jobs.identity import settings_hash
from runtime.jobs.transcripts import formats
from runtime.jobs.transcripts.formats import OutputFormat
from runtime.jobs.transcripts.places import named_recordings, outputs_in
from runtime.model import Model
from runtime.tasks.transcription.calls import ProgressBar, transcript_of
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.recording import Cursor
from runtime.tasks.transcription.run import Failure, Source, Update, run
from runtime.tasks.transcription.transcript import Segment

Events = Generator[Update | Failure, None, None]


@decoding_flags(SPEECH_FLAGS)
def transcribe(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    audio: Annotated[
        list[Path], typer.Argument(help="Audio or video files, or folders; - for standard input.")
    ],
    output: Annotated[
        Path | None,
        option("A file or a folder. A killed run goes on from there.", "--output", "-o"),
    ] = None,
    output_format: Annotated[
        OutputFormat | None, option("Default: by the output's ending, or txt.")
    ] = None,
    others: Others = None,
    weights: Weights = None,
    method: Annotated[str | None, option("mean or product.")] = None,
    device: Device = "auto",
    threads: Threads = None,
    cache_bytes: CacheBytes = None,
    **flags: Any,
) -> None:
    """Transcribe speech with a Whisper bundle.

    Exits 0 on success, 1 if some recordings failed, and 2 on any other error.
    """
    from runtime.jobs.transcripts.to_files import FileJob  # filelock is slow to import

    options = options_from(flags, SPEECH_FLAGS)
    named, format = named_recordings(audio), _format(output, output_format)
    if options.get("word_timestamps") and format != "json":
        raise OptionError("--word-timestamps needs --output-format json, which alone holds them.")
    outputs = _outputs(named, output, format, is_one_file=list(named) == audio[:1])
    ensemble = {"weights": weights, "method": method}
    model, identity = open_model(bundle, others, ensemble, device, threads, cache_bytes)
    with model:
        plan = Plan.of(model.processor, options)
        if outputs is None:
            shows_bar = not sys.stdout.isatty() or format != "txt" or len(named) > 1
            failed = _follow(_printed(model, plan, list(named), format), len(named), [], shows_bar)
        else:
            job = FileJob(plan, outputs, format, settings_hash(identity, options, format))
            failed = _follow(job.run(model.scheduler), len(named), job.done_before, shows_bar=True)
    if failed:
        raise typer.Exit(SOME_FAILED_STATUS)


def _format(output: Path | None, asked: OutputFormat | None) -> OutputFormat:
    by_name = formats.format_of(output) if output and not output.is_dir() else None
    if asked and by_name and asked != by_name:
        raise OptionError(f"--output-format is {asked}, and {output} says otherwise.")
    if (format := asked or by_name or "txt") in ("srt", "vtt"):
        formats.require_subtitles()
    return format


def _outputs(
    named: dict[Path, Path], output: Path | None, format: OutputFormat, is_one_file: bool
) -> dict[Path, Path] | None:
    """Each recording's file, or None for standard output."""
    if output is None or str(output) == "-":
        if len(named) > 1 and format in ("srt", "vtt"):
            raise OptionError(
                "Each recording needs its own subtitles. Name a folder with --output."
            )
        return None
    if Path("-") in named:
        raise OptionError("Standard input is transcribed to standard output. Leave out --output.")
    if output.is_dir() or not (output.exists() or formats.format_of(output)):
        return outputs_in(output, named, format)
    if output.exists() and not output.is_file():
        raise OptionError(f"--output must name a regular file or a folder, not {output}.")
    if not is_one_file:
        raise OptionError(f"For several recordings, --output takes a folder, not {output}.")
    return dict.fromkeys(named, output)


def _printed(model: Model, plan: Plan, paths: list[Path], format: OutputFormat) -> Events:
    """In the order given. Plain text appears as it is ready, and other formats whole."""
    sources = (
        Source(path, sys.stdin.buffer if str(path) == "-" else path, Cursor(0, language))
        for path, language in zip(paths, plan.languages(len(paths)), strict=True)
    )
    segments: list[Segment] = []
    has_title = False
    with closing(run(model.scheduler, plan, sources)) as events:
        for event in _in_order(events, paths):
            if isinstance(event, Update) and format == "txt":
                title = "" if has_title or len(paths) == 1 else f"==> {event.key} <==\n"
                _print(title + formats.lines(event.segments))
            elif isinstance(event, Update):
                segments += event.segments
                if event.share == 1:
                    _print(
                        formats.render(transcript_of(plan, segments, event), format, str(event.key))
                    )
            has_title = event.share < 1
            segments = segments if event.share < 1 else []
            yield event


def _in_order(events: Events, paths: list[Path]) -> Events:
    """Each recording's events wait until those before it have ended."""
    held: dict[Path, deque[Update | Failure]] = {path: deque() for path in paths}
    waiting = deque(held.values())
    for event in events:
        held[event.key].append(event)
        while waiting and waiting[0]:
            yield (first := waiting[0].popleft())
            if first.share == 1:
                waiting.popleft()


def _follow(events: Events, count: int, done_before: list[Path], shows_bar: bool) -> int:
    """Show progress and failures, and count the failures."""
    from tqdm import tqdm

    failed = skipped = 0
    with closing(events), closing(ProgressBar(count, shows_bar and sys.stderr.isatty())) as bar:
        for event in events:
            for path in done_before[skipped:]:
                bar.set(path, 1)
            skipped = len(done_before)
            bar.set(event.key, event.share)
            if isinstance(event, Failure):
                failed += 1
                tqdm.write(f"error: {event.error}", file=sys.stderr)
    for number, what in ((len(done_before), "were transcribed already"), (failed, "failed")):
        if number and (count > 1 or not failed):
            print(f"{number:,} of {count:,} recordings {what}.", file=sys.stderr)
    return failed


def _print(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(text, end="")  # which keeps it clear of the progress bar
    sys.stdout.flush()
