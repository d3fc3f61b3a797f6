"""An output file that a killed job can take up again, with nothing lost or repeated."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from runtime.core.errors import InputError, TercetError
from runtime.jobs.safe_files import WriteLock, write_atomically

JOB_VERSION = 2  # raised when the same job would write other rows


class Progress(msgspec.Struct):
    """Kept beside the output, and saved only after the rows that it counts are on disk."""

    made_from: dict[str, str]  # a hash each of the input, the bundles and the options
    records: int = 0
    failures: int = 0
    records_hash: str = ""  # standard input can be known only by what was read of it
    size: int = 0
    output_hash: str = xxhash.xxh3_64_hexdigest(b"")
    writing: bool = False  # rows past `size` may be half written
    version: int = 1


class Output:
    def __init__(self, file: BinaryIO, progress: Progress, ledger: Path | None = None) -> None:
        self.progress = progress
        self._file = file
        self._ledger = ledger
        self._hash = xxhash.xxh3_64()

    def append(
        self, text: str, records: int = 0, failures: int = 0, records_hash: str = ""
    ) -> None:
        data, progress = text.encode(errors="surrogateescape"), self.progress
        self._save(writing=True)
        self._file.write(data)
        self._file.flush()
        if self._ledger is not None:
            os.fsync(self._file.fileno())
        self._hash.update(data)
        progress.records += records
        progress.failures += failures
        progress.records_hash = records_hash
        progress.size += len(data)
        progress.output_hash = self._hash.hexdigest()
        self._save(writing=False)

    def take_up(self, path: Path) -> None:
        """Check that the file is as the job left it, and drop any half-written rows."""
        progress, remaining = self.progress, self.progress.size
        self._file.seek(0)
        while remaining and (chunk := self._file.read(min(remaining, 1 << 20))):
            self._hash.update(chunk)
            remaining -= len(chunk)
        has_more = bool(self._file.read(1))
        if self._hash.hexdigest() != progress.output_hash or (has_more and not progress.writing):
            raise InputError(f"{path} has changed since the job wrote it. {_START_AFRESH}")
        self._file.truncate(progress.size)

    def _save(self, writing: bool) -> None:
        self.progress.writing = writing
        if self._ledger is not None:
            draft = self._ledger.with_name(self._ledger.name + ".new")
            write_atomically(self._ledger, msgspec.json.encode(self.progress), draft)


_START_AFRESH = "Choose another --output, or delete that file to start again."


@contextmanager
def resumable(path: Path, made_from: dict[str, str]) -> Iterator[Output]:
    ledger, lock_path = (path.with_name(path.name + end) for end in (".progress", ".progress.lock"))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"--output must name a regular file in a folder that exists, not {path}.")
    lock = WriteLock(lock_path, f"Another job is writing {path}.")
    is_new = not path.exists()
    try:
        progress = _earlier_progress(path, ledger, made_from)
        with path.open("a+b") as file:
            output = Output(file, progress, ledger)
            output.take_up(path)
            yield output
    except TercetError:
        if is_new and path.exists() and not path.stat().st_size:
            path.unlink()
        raise
    finally:
        lock.release()


def _earlier_progress(path: Path, ledger: Path, made_from: dict[str, str]) -> Progress:
    progress = None
    if ledger.exists():
        try:
            progress = msgspec.json.decode(ledger.read_bytes(), type=Progress)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InputError(
                f"{ledger} is in the way, and is not a job's record. {_START_AFRESH}"
            ) from None
    if not path.exists() or not path.stat().st_size:
        return Progress(made_from, version=JOB_VERSION)
    if progress is None:
        raise InputError(f"{path} exists, and no job is known to have written it. {_START_AFRESH}")
    if progress.version > JOB_VERSION:
        raise InputError(f"{path} was begun by a later version of Tercet. Upgrade to continue it.")
    for what, digest in made_from.items():
        if progress.made_from.get(what) != digest:
            raise InputError(f"{path} was begun with another {what}. {_START_AFRESH}")
    return progress
