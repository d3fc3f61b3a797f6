"""`runtime.generate`: one call from a bundle's path to text."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from runtime.bundle.manifest import MANIFEST
from runtime.core.errors import BundleError
from runtime.ensemble_model import Ensemble
from runtime.inputs.forms import Input
from runtime.loading import load
from runtime.model import Model

KEPT_MODELS = 4

BundlePath = str | os.PathLike[str]

_ENSEMBLE_OPTIONS = ("weights", "method", "templates", "steps", "learning_rate")


@dataclass
class _Entry:
    stamp: Hashable
    model: Model | None = None
    loading: threading.Lock = field(default_factory=threading.Lock)


class _Recent:
    """The models last used. One that drops out is freed when its calls end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._models: dict[Hashable, _Entry] = {}  # the least recently used first

    def get(self, key: Hashable, stamp: Hashable, make: Callable[[], Model]) -> Model:
        with self._lock:
            if key not in self._models or self._models[key].stamp != stamp:
                self._models[key] = _Entry(stamp)
            entry = self._models[key]
        with entry.loading:  # only the calls that want this model wait for it
            try:
                entry.model = entry.model or make()
            finally:
                self._record_use(key, entry)
            return entry.model

    def _record_use(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            if self._models.get(key) is entry:
                del self._models[key]
                if entry.model is not None:
                    self._models[key] = entry
            loaded = [name for name, x in self._models.items() if x.model is not None]
            for oldest in loaded[:-KEPT_MODELS]:
                del self._models[oldest]


_by_process: dict[int, _Recent] = {}  # a fork can use neither its parent's models nor its lock


def generate(
    bundle: BundlePath | Sequence[BundlePath],
    inputs: Input | Sequence[Input],
    *,
    device: str = "auto",
    threads: int | None = None,
    cache_bytes: int | None = None,
    prefix_cache: bool = True,
    **options: Any,
) -> Any:
    """`load(bundle).generate(inputs, **options)`, keeping the last few models loaded.

    A list of bundles is an `Ensemble`, and takes its `weights`, `method` and other arguments too.
    """
    recent = _by_process.setdefault(os.getpid(), _Recent())

    how = repr((device, threads, cache_bytes, prefix_cache))

    def loaded(path: Path) -> Model:
        opening = partial(
            load, path, device, threads, cache_bytes=cache_bytes, prefix_cache=prefix_cache
        )
        return recent.get((path, how), _stamp(path), opening)

    if not isinstance(bundle, list | tuple):
        return loaded(_folder(bundle)).generate(inputs, **options)
    paths = tuple(map(_folder, bundle))
    settings = {name: options.pop(name) for name in _ENSEMBLE_OPTIONS if name in options}
    ensemble = recent.get(
        (paths, how, repr(settings)),
        tuple(map(_stamp, paths)),
        lambda: Ensemble([loaded(path) for path in paths], **settings),
    )
    return ensemble.generate(inputs, **options)


def _folder(bundle: object) -> Path:
    if not isinstance(bundle, str | os.PathLike):
        raise BundleError(f"Expected the path of a bundle, not {type(bundle).__name__}.")
    return Path(os.path.abspath(os.path.expanduser(bundle)))


def _stamp(folder: Path) -> Hashable:
    """Changes when a bundle is converted again, or when Optimum writes to its folder."""
    for name in (MANIFEST, "config.json"):
        if os.path.isfile(folder / name):
            stat = (folder / name).stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
    return None
