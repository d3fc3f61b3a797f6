"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain

from runtime.core import limits
from runtime.core.errors import InputError
from runtime.jobs.formats.lines import unreadable
from runtime.jobs.formats.records import Outcome, Record, no_such_field, results_of

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Table:
    """The first row names the columns."""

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
            missing = no_such_field(field or "text", self._names)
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
                record.size, record.error = sum(map(len, cells)), unreadable("".join(cells))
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
        results = results_of(outcome)[: len(self._columns)]
        return self._line([*own, *map(_cell, results), *extra])

    def _line(self, cells: list[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(cells)
        return line.getvalue()


def _cell(value: str | int | None) -> str:
    if isinstance(value, int):
        return str(value).lower()
    # The apostrophe keeps a spreadsheet from running a model's text as a formula.
    return f"'{value}" if value and value.lstrip(" ").startswith(_FORMULA_STARTS) else value or ""
