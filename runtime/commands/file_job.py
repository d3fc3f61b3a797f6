"""`tercet generate --input`: the files, the progress bar and the exit status of a job."""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from runtime.core.errors import InputError, OptionError, TercetError, UnknownTextWarning
from runtime.jobs.formats import FileFormat, format_of, open_format
from runtime.jobs.formats.records import Outcome, Record, result_columns
from runtime.jobs.identity import job_identity
from runtime.jobs.input import InputFile
from runtime.jobs.output import JOB_VERSION, Output, Progress, resumable
from runtime.jobs.run import BLOCK_RECORDS, Report, run_job
from runtime.model import Model
from runtime.reports import unknown_text_message


def run_file_job(
    model: Model,
    source: InputFile,
    target: Path | None,
    output_field: str,
    options: Mapping[str, Any],
    models: Sequence[object],
) -> int:
    """`models` is whatever tells this model from another. Returns how many records failed."""
    kind = _checked_format(source, target)
    if kind != "jsonl" and model.processor.options(options).num_return_sequences > 1:
        raise OptionError("Several outputs for each input need JSONL, where they can be a list.")
    with ExitStack() as stack:
        text = stack.enter_context(source.open())
        output = Output(sys.stdout.buffer, Progress({}, version=JOB_VERSION))
        if target is not None:
            made_from = job_identity(source, kind, output_field, options, models)
            output = stack.enter_context(resumable(target, made_from))
        progress, columns = output.progress, result_columns(output_field)
        is_version_1 = progress.version == 1
        if is_version_1:  # a file is finished as it was begun
            columns, options = columns[:4], {**options, "skip_special_tokens": True}
        rows = open_format(kind, text, source.field, columns, strict_json=is_version_1)
        reporter = _Reporter(text, source.size, to_terminal=target is None and sys.stdout.isatty())
        stack.callback(reporter.bar.close)
        if progress.records:
            _tell(f"Resuming after {progress.records:,} records.")
        # The summary names unknown characters once, in place of a warning for each block.
        with warnings.catch_warnings(action="ignore", category=UnknownTextWarning):
            block = 1 if text.isatty() else BLOCK_RECORDS
            run_job(
                model, rows, output, options, reporter.begin_block, block, source.size is not None
            )
        reporter.summarize(progress)
        return progress.failures


def _checked_format(source: InputFile, target: Path | None) -> FileFormat:
    kind = source.format or format_of(source.path or target)
    if not source.format and format_of(target) not in (kind, "text"):
        raise OptionError(f"The output is in the input's format, {kind}; {target} says otherwise.")
    if source.path and target and target.exists() and target.samefile(source.path):
        raise InputError(f"{target} is the input. Choose another --output.")
    return kind


class _Reporter:
    def __init__(self, text: TextIO, size: int | None, to_terminal: bool) -> None:
        self._file = None if size is None else text.buffer
        shown = sys.stderr.isatty() and not text.isatty() and not to_terminal
        self.bar = tqdm(total=size, unit="B", unit_scale=True, disable=not shown)
        self._counts: Counter[str] = Counter()
        self._unknown_tokens = 0
        self._unknown_characters: dict[str, None] = {}

    def begin_block(self) -> Report:
        return partial(self._report, self._file.tell() if self._file else None)

    def _report(self, block_end: int | None, record: Record, outcome: Outcome) -> None:
        self.bar.update(record.size if block_end is None else block_end - self.bar.n)
        if isinstance(outcome, TercetError):
            _tell(f"line {record.line}: {outcome}")
        elif outcome:
            best = outcome[0]
            self._counts["inputs were truncated"] += best.truncated
            self._counts["outputs reached the length limit"] += best.finish_reason == "length"
            self._unknown_tokens += best.unknown_tokens
            self._unknown_characters |= dict.fromkeys(best.unknown_characters)

    def summarize(self, progress: Progress) -> None:
        self.bar.close()
        if self._unknown_tokens:
            characters = "".join(self._unknown_characters)
            _tell(f"warning: {unknown_text_message(self._unknown_tokens, characters)}")
        self._counts[f"of {progress.records:,} records failed, and are marked"] = progress.failures
        for what, count in (+self._counts).items():
            _tell(f"{count:,} {what}.")


def _tell(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
