"""JSON Lines. Other values pass through as they were written, however large or precise."""

import json
import re
from collections.abc import Iterator

import msgspec

from runtime.core.errors import InputError, brief
from runtime.jobs.formats.lines import unreadable
from runtime.jobs.formats.records import Outcome, Record, is_blank, no_such_field, results_of

# If no row is usable in this many characters, the fields were named wrongly.
_LOOK_AHEAD = 1 << 24
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


class JsonLines:
    def __init__(
        self, lines: Iterator[str], field: str | None, columns: list[str], strict: bool
    ) -> None:
        self._lines = lines
        self._field = field or "text"
        self._columns = columns
        self._strict = strict

    def header(self) -> str:
        return ""

    def records(self) -> Iterator[Record]:
        records = (self._record(number, line) for number, line in enumerate(self._lines, 1))
        held, size = [], 0
        for record in records:
            held.append(record)
            size += record.size
            if (record.kept is not None and record.error is None) or size > _LOOK_AHEAD:
                break
        errors = [record.error for record in held if record.kept is not None]
        if errors and errors[0] and all(errors):
            raise errors[0]
        yield from held
        yield from records

    def row(self, record: Record, outcome: Outcome) -> str:
        if outcome is None and record.kept is None:
            return "\n"
        kept, results = record.kept or {}, zip(self._columns, results_of(outcome), strict=False)
        row = kept | {column: value for column, value in results if column not in kept}
        return msgspec.json.encode(row).decode() + "\n"

    def _record(self, number: int, line: str) -> Record:
        record = Record(number, error=unreadable(line), size=len(line))
        if record.error is not None or not line.strip():
            return record
        if line.lstrip().startswith('"'):
            line = f"{{{json.dumps(self._field)}: {line}}}"
        try:
            record.kept = kept = self._values(line)
            item = json.loads(bytes(kept[self._field])) if self._field in kept else None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            record.error = InputError(f"The line is not a JSON object: {brief(error)}")
            return record
        if taken := [column for column in self._columns if column in kept]:
            record.error = InputError(
                f"Line {number} has {taken[0]!r} already. Choose another --output-field."
            )
        elif self._field not in kept:
            record.error = no_such_field(self._field, list(kept))
        elif not is_blank(item):
            record.item = item
        return record

    def _values(self, line: str) -> dict[str, msgspec.Raw]:
        try:
            return msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        except msgspec.DecodeError:
            if self._strict or not line.lstrip().startswith("{"):
                raise
        # Python's `json` also writes NaN, Infinity and lone surrogates, and reads them back.
        json.loads(line)
        values, end = {}, 0
        while key := _KEY.match(line, end):
            _, end = json.JSONDecoder().raw_decode(line, key.end())
            values[msgspec.json.decode(key[1])] = msgspec.Raw(line[key.end() : end].encode())
        return values
