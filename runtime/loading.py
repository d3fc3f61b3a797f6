"""From a folder to a model on a device."""

import os
import re

from runtime import limits
from runtime.backends.cores import default_threads
from runtime.backends.step import Backend
from runtime.bundle import Bundle
from runtime.errors import DeviceError, OptionError
from runtime.model import Model
from runtime.reader import BundleReader
from runtime.text.tokenizer import Tokenizer


def load(path: str | os.PathLike[str], device: str = "auto", threads: int | None = None) -> Model:
    """Load a bundle on "cpu", "cuda", "cuda:1", or "auto": CUDA if it loads, else the CPU.

    `threads` defaults to the cores that the process may use.
    """
    bundle = Bundle.open(path)
    bundle.verify()
    return load_unverified(bundle, device, threads)


def load_unverified(bundle: Bundle, device: str, threads: int | None = None) -> Model:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device):
        raise OptionError(f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    if threads is None:
        threads = default_threads()
    if not isinstance(threads, int) or not 1 <= threads <= limits.MAX_THREADS:
        raise OptionError(f"threads must be from 1 to {limits.MAX_THREADS}, not {threads!r}.")
    manifest = bundle.manifest
    tokenizer = Tokenizer(manifest.tokenizer, bundle.file)
    reader = BundleReader(manifest.network, tokenizer, manifest.generation)
    return Model(_backend(bundle, device, threads), reader)


def _backend(bundle: Bundle, device: str, threads: int) -> Backend:
    from runtime.backends.fast import FastBackend
    from runtime.backends.sessions import Placement

    if device.startswith("cuda"):
        raise DeviceError("This bundle has no CUDA graphs.")
    return FastBackend(bundle, Placement("cpu", 0, threads))
