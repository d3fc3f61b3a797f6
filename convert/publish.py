"""Giving a finished bundle its name, so that a failure leaves nothing and harms nothing."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from convert.errors import OutputError
from runtime.bundle.manifest import MANIFEST

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left by file managers


@contextmanager
def publishing(output: Path, force: bool) -> Iterator[Path]:
    """An empty folder to fill, which becomes `output` if the block succeeds."""
    check_output(output, force)
    workshop = output.with_name(f".{output.name}.partial")
    new, old = workshop / "new", workshop / "old"
    workshop.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workshop / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OutputError(f"Another conversion is writing {output}.") from None
    try:
        _restore(old, output)  # a conversion may have been killed between its two renames
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir()
        yield new
        check_output(output, force)
        if output.exists():
            output.rename(old)
        new.rename(output)
    finally:
        _restore(old, output)
        lock.release()
        shutil.rmtree(workshop, ignore_errors=True)


def check_output(output: Path, force: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise OutputError(f"{output} is a file. Choose another folder with -o.")
    if output == Path.cwd() or os.path.ismount(output):
        raise OutputError(f"{output} cannot be replaced as a whole. Name a new folder inside it.")
    present = {path.name for path in output.iterdir()} - _LITTER
    if not present:
        return
    try:
        listed = {*json.loads((output / MANIFEST).read_bytes())["files"], MANIFEST}
    except (OSError, ValueError, LookupError, TypeError):
        raise OutputError(
            f"{output} holds files and is not a readable bundle, so even --force leaves it alone. "
            "Choose another folder with -o."
        ) from None
    if not force:
        raise OutputError(f"{output} is a bundle already. Pass --force to replace it.")
    if foreign := sorted(present - listed):
        raise OutputError(
            f"{output} also holds {', '.join(foreign[:3])}, which --force would delete. "
            "Move that out first."
        )


def _restore(old: Path, output: Path) -> None:
    if old.exists() and not output.exists():
        old.rename(output)
