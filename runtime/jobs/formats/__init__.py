"""Reading records from text lines, JSONL and CSV, and writing each back with its result."""

from pathlib import Path
from typing import Literal, TextIO

from runtime.core.errors import InputError, OptionError
from runtime.jobs.formats.jsonl import JsonLines
from runtime.jobs.formats.lines import TextLines, read_lines
from runtime.jobs.formats.records import Format
from runtime.jobs.formats.table import Table

FileFormat = Literal["text", "jsonl", "csv"]

_BY_SUFFIX: dict[str, FileFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_NOT_BY_LINES = (".json", ".xlsx", ".xls", ".ods", ".docx", ".parquet", ".gz", ".zip")


def format_of(path: Path | None) -> FileFormat:
    suffix = path.suffix.lower() if path else ""
    if suffix in _NOT_BY_LINES:
        raise InputError(
            f"Tercet reads text lines, JSONL and CSV, not {suffix}. Save {path} as one of them."
        )
    return _BY_SUFFIX.get(suffix, "text")


def open_format(
    kind: FileFormat,
    stream: TextIO,
    field: str | None,
    columns: list[str],
    strict_json: bool = False,
) -> Format:
    """`stream` leaves line ends as they are, and keeps undecodable bytes as surrogates."""
    if kind == "jsonl":
        return JsonLines(read_lines(stream), field, columns, strict_json)
    if kind == "csv":
        return Table(read_lines(stream), field, columns)
    if field is not None:
        raise OptionError("--field is for JSONL and CSV. Name the format with --input-format.")
    return TextLines(read_lines(stream))
