"""`runtime.generate`: one call from a bundle's path to text."""

import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from runtime.bundle import MANIFEST
from runtime.errors import BundleError
from runtime.inputs import Input
from runtime.loading import load
from runtime.model import Model

KEPT_MODELS = 4

BundlePath = str | os.PathLike[str]

_locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy a held lock


def generate(
    bundle: BundlePath,
    inputs: Input | Sequence[Input],
    *,
    device: str = "auto",
    threads: int | None = None,
    **options: Any,
) -> Any:
    """`load(bundle).generate(inputs, **options)`, keeping the last few models loaded."""
    return _loaded(bundle, device, threads).generate(inputs, **options)


def _loaded(bundle: BundlePath, device: str, threads: int | None) -> Model:
    if not isinstance(bundle, str | os.PathLike):
        raise BundleError(f"Expected the path of a bundle, not {type(bundle).__name__}.")
    folder = Path(bundle).expanduser()
    try:
        stat = (folder / MANIFEST if (folder / MANIFEST).exists() else folder).stat()
    except (OSError, ValueError):
        return load(folder, device, threads)  # which explains what is wrong
    # Converting again writes a new manifest, so a stale model is never found.
    stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size, os.getpid())
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _load_once(folder.resolve(), stamp, device, threads)


@lru_cache(maxsize=KEPT_MODELS)
def _load_once(folder: Path, stamp: tuple[int, ...], device: str, threads: int | None) -> Model:
    return load(folder, device, threads)
