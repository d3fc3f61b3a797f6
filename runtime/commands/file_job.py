"""`tercet generate --input`: the files, the progress bar and the exit status of a job."""

import codecs
import io
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import xxhash
from tqdm import tqdm

from runtime.bundle import describe_file
from runtime.errors import InputError, OptionError, TercetError
from runtime.jobs.formats import FileFormat, Outcome, Record, format_of, open_format
from runtime.jobs.output import Output, Progress, resumable
from runtime.jobs.run import BLOCK_RECORDS, run_job
from runtime.model import Model


@dataclass(frozen=True)
class Files:
    input: Path | None  # None for standard input
    output: Path | None  # None for standard output
    format: FileFormat | None
    field: str | None
    output_field: str
    encoding: str


def run_file_job(
    model: Model, files: Files, options: Mapping[str, Any], models: Sequence[object]
) -> int:
    """`models` is whatever tells this model from another. Returns how many records failed."""
    kind = files.format or format_of(files.input or files.output)
    if not files.format and format_of(files.output) not in (kind, "text"):
        raise OptionError(
            f"The output is in the input's format, {kind}; {files.output} says otherwise."
        )
    if kind != "jsonl" and model.reader.options(options).num_return_sequences > 1:
        raise OptionError("Several outputs for each input need JSONL, where they can be a list.")
    if (
        files.input
        and files.output
        and files.output.exists()
        and files.output.samefile(files.input)
    ):
        raise InputError(f"{files.output} is the input. Choose another --output.")
    with ExitStack() as stack:
        raw = stack.enter_context(files.input.open("rb")) if files.input else sys.stdin.buffer
        is_file = files.input is not None and files.input.is_file()
        text = io.TextIOWrapper(
            cast(BinaryIO, raw), _codec(files.encoding), "surrogateescape", newline=""
        )
        stack.callback(text.detach)
        source = open_format(kind, text, files.field, files.output_field)
        output = Output(sys.stdout.buffer, Progress({}))
        if files.output is not None:
            settings = (
                sorted(options.items()),
                kind,
                files.field,
                files.output_field,
                files.encoding,
            )
            made_from = {
                "input": describe_file(files.input).xxh3 if files.input and is_file else "",
                "bundle": _hash(models),
                "set of options": _hash(settings),
            }
            output = stack.enter_context(resumable(files.output, made_from))
        shown = (
            sys.stderr.isatty()
            and not raw.isatty()
            and not (files.output is None and sys.stdout.isatty())
        )
        size = files.input.stat().st_size if files.input and is_file else None
        bar = stack.enter_context(tqdm(total=size, unit="B", unit_scale=True, disable=not shown))
        counts: Counter[str] = Counter()

        def report(record: Record, outcome: Outcome) -> None:
            bar.update(raw.tell() - bar.n if is_file else record.size)
            if isinstance(outcome, TercetError):
                tqdm.write(f"line {record.line}: {outcome}", file=sys.stderr)
            elif outcome:
                counts["inputs were truncated"] += outcome[0].truncated
                counts["outputs reached the length limit"] += outcome[0].finish_reason == "length"

        if output.progress.records:
            tqdm.write(f"Resuming after {output.progress.records:,} records.", file=sys.stderr)
        try:
            run_job(model, source, output, options, report, 1 if raw.isatty() else BLOCK_RECORDS)
        except UnicodeError as error:
            raise InputError(f"The input is not {files.encoding}: {error}") from None
        bar.close()
        progress = output.progress
        counts[f"of {progress.records:,} records failed, and are marked"] = progress.failures
        for what, count in (+counts).items():
            tqdm.write(f"{count:,} {what}.", file=sys.stderr)
        return progress.failures


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise OptionError(f"Unknown encoding {encoding!r}.") from None
    return "utf-8-sig" if name == "utf-8" else name


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
