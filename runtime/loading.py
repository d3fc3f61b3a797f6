"""From a folder to a model on a device."""

import os
import re
from numbers import Real

from runtime.backends.selection import Settings, open_backend
from runtime.bundle.folder import Bundle
from runtime.bundle.optimum import open_bundle
from runtime.core import limits
from runtime.core.errors import OptionError
from runtime.core.optimizations import ALL, Optimizations
from runtime.inputs.processor import BundleProcessor
from runtime.model import BundleModel


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    cache_bytes: int | None = None,
    prefix_cache: bool = True,
) -> BundleModel:
    """Load a bundle on "cpu", "cuda", "cuda:1", or "auto": CUDA if it loads, else the CPU.

    `threads` defaults to the cores that the process may use. `cache_bytes` bounds the memory for KV
    caches, logits and attention, and defaults to a quarter of the device's. `prefix_cache` keeps
    the keys and values of recent prompts, for later ones that begin alike.
    """
    if not isinstance(prefix_cache, bool):
        raise OptionError(f"prefix_cache must be True or False, not {prefix_cache!r}.")
    bundle = open_bundle(path)
    with bundle.verified():
        optimizations = Optimizations(prefix_cache=prefix_cache)
        return load_unverified(bundle, device, threads, cache_bytes, optimizations)


def load_unverified(
    bundle: Bundle,
    device: str,
    threads: int | None = None,
    cache_bytes: int | None = None,
    optimizations: Optimizations = ALL,
) -> BundleModel:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device):
        raise OptionError(f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    if threads is not None and not (
        isinstance(threads, int) and 1 <= threads <= limits.MAX_THREADS
    ):
        raise OptionError(f"threads must be from 1 to {limits.MAX_THREADS}, not {threads!r}.")
    settings = Settings(threads, _whole_bytes(cache_bytes), optimizations)
    processor = BundleProcessor.of(bundle)
    return BundleModel(bundle, open_backend(bundle, device, settings), processor, optimizations)


def _whole_bytes(size: object) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, Real) or not 1 <= float(size) < 2**62:
        raise OptionError(f"cache_bytes must be a positive number of bytes, not {size!r}.")
    return int(float(size))
