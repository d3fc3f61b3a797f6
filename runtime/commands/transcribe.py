"""`tercet transcribe`."""

import sys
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
from runtime.jobs.transcripts.places import choose_outputs, named_recordings
from runtime.jobs.transcripts.printing import print_transcripts
from runtime.tasks.transcription.calls import ProgressBar
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.run import Events, Failure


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
    outputs = choose_outputs(named, output, format, is_one_file=list(named) == audio[:1])
    ensemble = {"weights": weights, "method": method}
    model, identity = open_model(bundle, others, ensemble, device, threads, cache_bytes)
    with model:
        plan = Plan.of(model.processor, options)
        if outputs is None:
            shows_bar = not sys.stdout.isatty() or format != "txt" or len(named) > 1
            events = print_transcripts(model.scheduler, plan, list(named), format, _print)
            failed = _follow(events, len(named), [], shows_bar)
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
