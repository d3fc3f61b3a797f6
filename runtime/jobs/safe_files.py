"""Writing a job's files so that neither a kill nor a second run can damage them."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runtime.core.errors import InputError


class WriteLock:
    """Held from its creation. If another run holds it, that raises `refusal` without waiting."""

    def __init__(self, path: Path, refusal: str) -> None:
        self._lock = FileLock(path)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(refusal) from None

    def release(self) -> None:
        self._lock.release()
        with suppress(OSError):
            os.unlink(self._lock.lock_file)


def write_atomically(path: Path, data: bytes, draft: Path) -> None:
    """`path` gets all of `data` or stays as it was. `draft` must be on the same file system."""
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
