"""The lines of an input, and the format in which each line is one text."""

import re
from collections.abc import Iterator
from typing import TextIO

from runtime.bundle.folder import LFS_POINTER
from runtime.core import limits
from runtime.core.errors import InputError
from runtime.jobs.formats.records import Outcome, Record, results_of

_LONGEST_LINE = 8 * limits.MAX_INPUT_CHARACTERS  # JSON may escape each character
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(stream: TextIO) -> Iterator[str]:
    """Each line with its end. Of an over-long one, only enough to tell that it is."""
    line = stream.readline(_LONGEST_LINE + 1)
    if line.startswith(("\udcff\udcfe", "\udcfe\udcff")) or line[1:2] == line[3:4] == "\0":
        raise InputError("The input is not UTF-8. If it is UTF-16, pass --encoding utf-16.")
    if line.startswith(LFS_POINTER):
        raise InputError("The input is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    while line:
        yield line
        while len(line) > _LONGEST_LINE and not line.endswith(("\n", "\r")):
            line = stream.readline(_LONGEST_LINE + 1)
        line = stream.readline(_LONGEST_LINE + 1)


def unreadable(text: str) -> InputError | None:
    if len(text) > _LONGEST_LINE:
        return InputError(f"The record has more than {_LONGEST_LINE:,} characters.")
    if _UNDECODED.search(text):
        return InputError("The record is not UTF-8. Name its encoding, as in --encoding cp1252.")
    return None


class TextLines:
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def header(self) -> str:
        return ""

    def records(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines, 1):
            error = unreadable(line)
            text = None if error or not line.strip() else line.rstrip("\r\n")
            yield Record(number, text, error=error, size=len(line))

    def row(self, record: Record, outcome: Outcome) -> str:
        text, _, _, error, _ = results_of(outcome)
        # One line out for each line in.
        return "\\n".join((f"[error: {error}]" if error else text or "").splitlines()) + "\n"
