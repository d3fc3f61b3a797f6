"""Opening a user's file of inputs. Jobs, `--samples` and `bench` all read it here."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from runtime.core.errors import InputError, OptionError
from runtime.jobs.formats import FileFormat, format_of, open_format


@dataclass(frozen=True)
class InputFile:
    path: Path | None  # None for standard input
    format: FileFormat | None = None  # None: by the path's ending
    field: str | None = None
    encoding: str = "utf-8"

    @property
    def size(self) -> int | None:
        """None for standard input or a pipe, which can be read only once."""
        return self.path.stat().st_size if self.path and self.path.is_file() else None

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The stream that `open_format` takes."""
        with ExitStack() as stack:
            raw = stack.enter_context(self.path.open("rb")) if self.path else sys.stdin.buffer
            text = io.TextIOWrapper(cast(BinaryIO, raw), self._codec, "surrogateescape", newline="")
            stack.callback(text.detach)
            try:
                yield text
            except UnicodeError as error:
                raise InputError(f"The input is not {self.encoding}: {error}") from None

    def first_inputs(self, most: int) -> list[Any]:
        """The first texts, lists of token ids or chats. A bad record among them is an error."""
        items = []
        with self.open() as text:
            source = open_format(self.format or format_of(self.path), text, self.field, columns=[])
            for record in islice((x for x in source.records() if x.error or x.item), most):
                if record.error:
                    raise InputError(f"{self.path}, line {record.line}: {record.error}")
                items.append(record.item)
        if not items:
            raise InputError(f"{self.path} has no text. Give one input on each line.")
        return items

    @property
    def _codec(self) -> str:
        try:
            name = codecs.lookup(self.encoding).name
        except LookupError:
            raise OptionError(f"Unknown encoding {self.encoding!r}.") from None
        return "utf-8-sig" if name == "utf-8" else name
