"""From a folder to a model on a device."""

import os
import re

from runtime.backends.resources import default_threads
from runtime.backends.standard.backend import StandardBackend
from runtime.bundle.folder import Bundle
from runtime.bundle.optimum import open_bundle
from runtime.bundle.ports import standard_files
from runtime.bundle.probe import prove
from runtime.core import limits
from runtime.core.errors import CudaUnavailableError, DeviceError, OptionError, warn
from runtime.core.step import Backend
from runtime.inputs.processor import BundleProcessor
from runtime.model import BundleModel
from runtime.text.tokenizer import Tokenizer


def load(
    path: str | os.PathLike[str], device: str = "auto", threads: int | None = None
) -> BundleModel:
    """Load a bundle on "cpu", "cuda", "cuda:1", or "auto": CUDA if it loads, else the CPU.

    `threads` defaults to the cores that the process may use.
    """
    bundle = open_bundle(path)
    bundle.verify()
    return load_unverified(bundle, device, threads)


def load_unverified(bundle: Bundle, device: str, threads: int | None = None) -> BundleModel:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device):
        raise OptionError(f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    if threads is not None and not (
        isinstance(threads, int) and 1 <= threads <= limits.MAX_THREADS
    ):
        raise OptionError(f"threads must be from 1 to {limits.MAX_THREADS}, not {threads!r}.")
    manifest = bundle.manifest
    tokenizer = Tokenizer(manifest.tokenizer, bundle.file)
    processor = BundleProcessor(manifest.network, tokenizer, manifest.generation)
    return BundleModel(bundle, _backend(bundle, device, threads), processor)


def _backend(bundle: Bundle, device: str, threads: int | None) -> Backend:
    if device == "auto":
        try:
            return _backend(bundle, "cuda", threads)
        except CudaUnavailableError:
            pass
        except DeviceError as error:
            warn(f"Using the CPU. {error}")
        device = "cpu"
    kind, _, index = device.partition(":")
    device_id = int(index or 0)
    if bundle.manifest.format == "torchscript":
        backend = _torchscript(bundle, kind, device_id, threads)
    elif bundle.manifest.layout == "standard":
        backend = _standard_onnx(bundle, kind, threads or default_threads())
    else:
        return _fast_onnx(bundle, kind, device_id, threads or default_threads())
    if kind == "cuda":
        prove(backend, bundle.manifest.probe)
    return backend


def _torchscript(bundle: Bundle, kind: str, device_id: int, threads: int | None) -> Backend:
    from runtime.backends.standard.torchscript import TorchGraphs, require_cuda

    if kind == "cuda":
        require_cuda(device_id)
    device = "cpu" if kind == "cpu" else f"cuda:{device_id}"
    return StandardBackend(TorchGraphs(bundle, device, threads), bundle.manifest.network)


def _standard_onnx(bundle: Bundle, kind: str, threads: int) -> Backend:
    from runtime.backends.standard.onnx_graphs import OnnxGraphs

    if kind == "cuda":
        raise CudaUnavailableError(
            "Tercet runs the standard ONNX layout on the CPU only. For CUDA, convert with "
            "--layout fast or --format torchscript."
        )
    network = bundle.manifest.network
    files = {name: bundle.graph(kind, name) for name in standard_files(network.has_encoder)}
    return StandardBackend(OnnxGraphs(files, threads, not network.one_token_steps), network)


def _fast_onnx(bundle: Bundle, kind: str, device_id: int, threads: int) -> Backend:
    from runtime.backends.fast.backend import FastBackend
    from runtime.backends.fast.cuda.backend import GpuBackend
    from runtime.backends.fast.cuda.driver import require_cuda
    from runtime.backends.sessions import Cpu, Gpu

    if kind == "cpu":
        return FastBackend(bundle, Cpu(threads))
    require_cuda(device_id)
    return GpuBackend(bundle, Gpu(device_id))
