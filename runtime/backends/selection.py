"""Choosing and opening the backend for a bundle and a device.

The imports are late, since an install may have only one of ONNX Runtime and torch.
"""

from typing import NamedTuple

import msgspec

from runtime.backends.resources import default_cache_bytes, default_threads, host_memory
from runtime.backends.standard.backend import StandardBackend
from runtime.bundle.folder import Bundle
from runtime.bundle.ports import standard_files
from runtime.bundle.probe import prove
from runtime.core.budget import MemoryBudget
from runtime.core.errors import BundleError, CudaUnavailableError, DeviceError, warn
from runtime.core.optimizations import Optimizations
from runtime.core.step import Backend


class Settings(NamedTuple):
    threads: int | None
    cache_bytes: int | None
    optimizations: Optimizations

    def budget(self, bundle: Bundle, device_memory: int) -> MemoryBudget:
        return MemoryBudget(self.cache_bytes or default_cache_bytes(device_memory, bundle.size))


def open_backend(bundle: Bundle, device: str, settings: Settings) -> Backend:
    if device == "auto":
        try:
            return open_backend(bundle, "cuda", settings)
        except CudaUnavailableError:
            pass
        except DeviceError as error:
            warn(f"Using the CPU. {error}")
        device = "cpu"
    gpu = None if device == "cpu" else int(device.partition(":")[2] or 0)
    if bundle.manifest.format == "torchscript":
        return _torchscript(bundle, gpu, settings)
    if bundle.manifest.layout == "standard":
        return _standard_onnx(bundle, gpu, settings)
    return _fast_on_cpu(bundle, settings) if gpu is None else _fast_on_cuda(bundle, gpu, settings)


def _fast_on_cpu(bundle: Bundle, settings: Settings) -> Backend:
    from runtime.backends.fast.cpu_backend import CpuBackend

    threads, budget = settings.threads or default_threads(), settings.budget(bundle, host_memory())
    return CpuBackend(bundle, threads, budget, settings.optimizations)


def _fast_on_cuda(bundle: Bundle, gpu: int, settings: Settings) -> Backend:
    from runtime.backends.fast.cuda.backend import CudaBackend
    from runtime.backends.fast.cuda.driver import gpu_memory, require_cuda
    from runtime.backends.fast.cuda.gpu import Gpu

    require_cuda(gpu)
    budget = settings.budget(bundle, gpu_memory(gpu))
    return CudaBackend(bundle, Gpu(gpu), budget, settings.optimizations)


def _torchscript(bundle: Bundle, gpu: int | None, settings: Settings) -> Backend:
    from runtime.backends.standard.torchscript import TorchGraphs, gpu_memory, require_cuda

    if gpu is not None:
        require_cuda(gpu)
    graphs = TorchGraphs(bundle, "cpu" if gpu is None else f"cuda:{gpu}", settings.threads)
    budget = settings.budget(bundle, host_memory() if gpu is None else gpu_memory(gpu))
    backend = StandardBackend(graphs, bundle.manifest.network, budget)
    if gpu is not None:
        prove(backend, bundle.manifest.probe)
    return backend


def _standard_onnx(bundle: Bundle, gpu: int | None, settings: Settings) -> Backend:
    from runtime.backends.device import Cpu
    from runtime.backends.standard.onnx_graphs import OnnxGraphs

    if gpu is not None:
        raise CudaUnavailableError(
            "Tercet runs the standard ONNX layout on the CPU only. For CUDA, convert with "
            "--layout fast or --format torchscript."
        )
    network = bundle.manifest.network
    files = {name: bundle.graph("cpu", name) for name in standard_files(network.has_encoder)}
    cpu = Cpu(settings.threads or default_threads(), bundle.weight_files())
    graphs = OnnxGraphs(files, cpu, not network.one_token_steps)
    if network.self_cache is None:
        own, cross = graphs.cache_shape(is_cross=False), graphs.cache_shape(is_cross=True)
        if own is None:
            raise BundleError(f"{files['decoder_with_past']} has no inputs for a KV cache.")
        network = msgspec.structs.replace(network, self_cache=own, cross_cache=cross)
    return StandardBackend(graphs, network, settings.budget(bundle, host_memory()))
