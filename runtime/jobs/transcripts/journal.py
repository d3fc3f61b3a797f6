"""The record of one transcript's file, by which a killed run goes on and no other file is lost.

It is JSON lines in a hidden folder beside the transcript: a header, then each window's segments.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from runtime.core.errors import InputError
from runtime.jobs.safe_files import WriteLock, write_atomically
from runtime.tasks.transcription.recording import Advance, Cursor
from runtime.tasks.transcription.transcript import Segment

JOURNALS = ".tercet"
JOURNAL_VERSION = 1

_CURE = "Choose another --output, or delete that file."


class Header(msgspec.Struct):
    audio: str  # a hash of the recording
    settings: str  # and one of the bundles and the options
    written: list[str] = []  # the hashes that the transcript's file has if it is ours
    is_finished: bool = False
    version: int = JOURNAL_VERSION


class Journal:
    def __init__(self, output: Path) -> None:
        self.advances: list[Advance] = []
        self._output = output
        self._path = output.parent / JOURNALS / output.name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._draft = Path(f"{self._path}.new")
        self._lock = WriteLock(Path(f"{self._path}.lock"), f"Another run is writing {output}.")

    def begin(self, audio: str, settings: str) -> bool:
        """Take up what an earlier run of the same work left. False if it left nothing to do."""
        earlier, exists = self._read(), os.path.lexists(self._output)
        self._header = Header(audio, settings, earlier.written)
        self._check_is_ours()
        if exists and earlier.audio != audio:
            raise InputError(f"{self._output} is the transcript of another recording. {_CURE}")
        if (earlier.audio, earlier.settings) != (audio, settings):
            self.advances = []
        elif exists and earlier.is_finished:
            return False
        self._save()
        return True

    @property
    def segments(self) -> list[Segment]:
        return [segment for advance in self.advances for segment in advance.segments]

    def append(self, segments: list[Segment], cursor: Cursor) -> None:
        self.advances.append(Advance(segments, cursor))
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(self.advances[-1]) + b"\n")

    def finish(self, text: str) -> None:
        """The file appears whole or not at all, and only once the journal knows its hash."""
        data = text.encode()
        digest = xxhash.xxh3_64_hexdigest(data)
        self._check_is_ours()
        self._header.written = [*self._header.written, digest]
        self._save()
        write_atomically(self._output, data, self._draft)
        self._header.written, self._header.is_finished, self.advances = [digest], True, []
        self._save()

    def close(self) -> None:
        self._lock.release()

    def _check_is_ours(self) -> None:
        output = self._output
        digest = xxhash.xxh3_64_hexdigest(output.read_bytes()) if output.is_file() else None
        if os.path.lexists(output) and digest not in self._header.written:
            cause = (
                "has changed since Tercet wrote it" if self._header.written else "exists already"
            )
            raise InputError(f"{output} {cause}. {_CURE}")

    def _read(self) -> Header:
        """A kill may have cut the last line short, and the work of that line is done again."""
        header = Header("", "")
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            first, *rest = self._path.read_bytes().split(b"\n")
            header = msgspec.json.decode(first, type=Header)
            if header.version > JOURNAL_VERSION:
                raise InputError(f"{self._output} was begun by a later version of Tercet. Upgrade.")
            for line in rest:
                self.advances.append(msgspec.json.decode(line, type=Advance))
        return header

    def _save(self) -> None:
        lines = msgspec.json.Encoder().encode_lines([self._header, *self.advances])
        write_atomically(self._path, lines, self._draft)
