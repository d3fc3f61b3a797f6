"""Reading records from text lines, JSONL and CSV, and writing each back with its result."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol, TextIO

import msgspec

from runtime import limits
from runtime.decoding.search import Hypothesis
from runtime.errors import InputError, OptionError, TercetError, brief, suggestion

FileFormat = Literal["text", "jsonl", "csv"]
Outcome = list[Hypothesis] | TercetError | None  # None for a blank record

_BY_SUFFIX: dict[str, FileFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_NOT_BY_LINES = (".json", ".xlsx", ".xls", ".ods", ".docx", ".parquet", ".gz", ".zip")
_LONGEST_LINE = 8 * limits.MAX_INPUT_CHARACTERS  # JSON may escape each character
_UNDECODED = re.compile("[\udc80-\udcff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass
class Record:
    line: int
    item: Any = None  # what the model reads; None for a blank or bad record
    kept: Any = None  # the rest of its row
    error: TercetError | None = None
    size: int = 0


class Format(Protocol):
    def header(self) -> str: ...

    def records(self) -> Iterator[Record]: ...

    def row(self, record: Record, outcome: Outcome) -> str: ...


def format_of(path: Path | None) -> FileFormat:
    suffix = path.suffix.lower() if path else ""
    if suffix in _NOT_BY_LINES:
        raise InputError(
            f"Tercet reads text lines, JSONL and CSV, not {suffix}. Save {path} as one of them."
        )
    return _BY_SUFFIX.get(suffix, "text")


def open_format(kind: FileFormat, stream: TextIO, field: str | None, output_field: str) -> Format:
    """`stream` leaves line ends as they are, and keeps undecodable bytes as surrogates."""
    if kind == "text":
        if field is not None:
            raise OptionError("--field is for JSONL and CSV. Name the format with --input-format.")
        return TextLines(_lines(stream))
    columns = result_columns(output_field)
    return (JsonLines if kind == "jsonl" else Table)(_lines(stream), field, columns)


def _lines(stream: TextIO) -> Iterator[str]:
    """Each line with its end. Of an over-long one, only enough to tell that it is."""
    line = stream.readline(_LONGEST_LINE + 1)
    if line.startswith(("\udcff\udcfe", "\udcfe\udcff")) or line[1:2] == line[3:4] == "\0":
        raise InputError("The input is not UTF-8. If it is UTF-16, pass --encoding utf-16.")
    while line:
        yield line
        while len(line) > _LONGEST_LINE and not line.endswith(("\n", "\r")):
            line = stream.readline(_LONGEST_LINE + 1)
        line = stream.readline(_LONGEST_LINE + 1)


def _unreadable(text: str) -> InputError | None:
    if len(text) > _LONGEST_LINE:
        return InputError(f"The record has more than {_LONGEST_LINE:,} characters.")
    if _UNDECODED.search(text):
        return InputError("The record is not UTF-8. Name its encoding, as in --encoding cp1252.")
    return None


def is_blank(item: object) -> bool:
    return item is None or (isinstance(item, str) and not item.strip())


def result_columns(output_field: str) -> list[str]:
    return [output_field + suffix for suffix in ("", "_finish_reason", "_truncated", "_error")]


def results_of(outcome: Outcome) -> list[Any]:
    """Output, finish reason, whether the input was truncated, and error."""
    if not isinstance(outcome, list):
        return [None, None, None, None if outcome is None else str(outcome)]
    texts, reasons = [x.text for x in outcome], [x.finish_reason for x in outcome]
    if len(outcome) == 1:
        return [texts[0], reasons[0], outcome[0].truncated, None]
    return [texts, reasons, outcome[0].truncated, None]


class TextLines:
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def header(self) -> str:
        return ""

    def records(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines, 1):
            error = _unreadable(line)
            text = None if error or not line.strip() else line.rstrip("\r\n")
            yield Record(number, text, error=error, size=len(line))

    def row(self, record: Record, outcome: Outcome) -> str:
        text, *_, error = results_of(outcome)
        # One line out for each line in.
        return "\\n".join((f"[error: {error}]" if error else text or "").splitlines()) + "\n"


class JsonLines:
    def __init__(self, lines: Iterator[str], field: str | None, columns: list[str]) -> None:
        self._lines = lines
        self._field = field or "text"
        self._columns = columns
        self._has_field = False

    def header(self) -> str:
        return ""

    def records(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines, 1):
            record = Record(number, error=_unreadable(line), size=len(line))
            if record.error is None and line.strip():
                self._parse(line, record)
            yield record

    def row(self, record: Record, outcome: Outcome) -> str:
        if outcome is None and record.kept is None:
            return "\n"
        row = (record.kept or {}) | dict(zip(self._columns, results_of(outcome), strict=True))
        return msgspec.json.encode(row).decode() + "\n"

    def _parse(self, line: str, record: Record) -> None:
        try:
            if line.lstrip().startswith('"'):
                line = f"{{{json.dumps(self._field)}: {line}}}"
            # Other values pass through as they were written, however large or precise.
            record.kept = kept = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
            item = msgspec.json.decode(kept[self._field]) if self._field in kept else None
        except (msgspec.DecodeError, RecursionError) as error:
            record.error = InputError(f"The line is not a JSON object: {brief(error)}")
            return
        if taken := [column for column in self._columns if column in kept]:
            raise InputError(
                f"Line {record.line} has {taken[0]!r} already. Choose another --output-field."
            )
        if self._field not in kept:
            record.error = _no_such_field(self._field, list(kept))
            if not self._has_field:  # no row would have it
                raise record.error
        self._has_field = True
        record.item = None if is_blank(item) else item


class Table:
    """CSV or TSV, whose first row names the columns."""

    def __init__(self, lines: Iterator[str], field: str | None, columns: list[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_INPUT_CHARACTERS + 1))
        self._skipped, first, declared = 0, "", None
        for first in lines:
            if match := re.fullmatch(r'"?sep=(.)"?\s*', first):  # Excel's way to name the delimiter
                declared = match[1]
            elif first.strip(",;\t\r\n "):
                break
            self._skipped += 1
        else:
            raise InputError("The CSV input is empty: it needs a row of column names.")
        outside_quotes = re.sub(r'"[^"]*"', "", first)
        self._delimiter = declared or max(",;\t|", key=outside_quotes.count)
        spaced = f"{self._delimiter} " in outside_quotes  # as when typed by hand
        self._reader = csv.reader(
            chain([first], lines), delimiter=self._delimiter, skipinitialspace=spaced, strict=True
        )
        try:
            self._names = next(self._reader)
        except csv.Error as error:
            raise InputError(f"The CSV header cannot be read: {error}.") from None
        names = [name.strip().casefold() for name in self._names]
        wanted = (field or (names[0] if len(names) == 1 else "text")).strip().casefold()
        if names.count(wanted) != 1:
            missing = _no_such_field(field or "text", self._names)
            raise InputError(f"{missing} The first row must name the columns.")
        if len(names) == 1 and field is None and wanted != "text":
            raise InputError(
                f"The first row is {self._names[0][:60]!r}. If that names the column, pass it as "
                "--field; if the file has no header, pass --input-format text."
            )
        if taken := [column for column in columns if column.casefold() in names]:
            raise InputError(
                f"The input has a column {taken[0]!r} already. Choose another --output-field."
            )
        self._index, self._columns = names.index(wanted), columns

    def header(self) -> str:
        return "\ufeff" + self._line(self._names + self._columns)  # or Excel misreads UTF-8

    def records(self) -> Iterator[Record]:
        width = len(self._names)
        while True:
            record = Record(self._skipped + self._reader.line_num + 1, kept=[])
            try:
                record.kept = cells = next(self._reader)
            except StopIteration:
                return
            except csv.Error as error:
                last = self._skipped + self._reader.line_num
                if last > record.line:  # where its rows end can no longer be told
                    raise InputError(
                        f"Line {record.line} opens a quote that is not closed properly."
                    ) from None
                record.error = InputError(f"The row is not valid CSV: {error}.")
            else:
                record.size, record.error = sum(map(len, cells)), _unreadable("".join(cells))
                if any(cells[width:]):
                    record.error = InputError(
                        f"The row has {len(cells)} cells for {width} columns. "
                        f"Put quotes around a text that holds {self._delimiter!r}."
                    )
                text = cells[self._index] if self._index < len(cells) else ""
                record.item = (
                    text.replace("\r\n", "\n") if text.strip() and not record.error else None
                )
            yield record

    def row(self, record: Record, outcome: Outcome) -> str:
        if outcome is None and not record.kept:
            return "\r\n"
        width = len(self._names)
        own = [*record.kept, *[""] * width][:width]
        extra = record.kept[width:] if any(record.kept[width:]) else []
        return self._line([*own, *map(_cell, results_of(outcome)), *extra])

    def _line(self, cells: list[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(cells)
        return line.getvalue()


def _cell(value: str | bool | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    # The apostrophe keeps a spreadsheet from running a model's text as a formula.
    return f"'{value}" if value and value.lstrip(" ").startswith(_FORMULA_STARTS) else value or ""


def _no_such_field(field: str, names: list[str]) -> InputError:
    return InputError(
        f"Expected one field {field!r} among {', '.join(map(repr, names[:12]))[:300]}."
        f"{suggestion(field, set(names) - {field})} Name the input's with --field."
    )
