"""Running a TorchScript bundle's graphs, on the CPU or on CUDA."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runtime.bundle.folder import Bundle
from runtime.bundle.ports import standard_ports
from runtime.core.arrays import Array
from runtime.core.errors import BundleError, CudaUnavailableError, DeviceError, TercetError, brief
from runtime.core.scores import CANDIDATES, Scores, Share, split_scores

try:
    import torch
except ImportError as error:
    raise TercetError(
        "A TorchScript bundle needs torch. Run `pip install 'torch<2.16'`, or convert to ONNX."
    ) from error

MODULE_FILE = "model.pt"
JIT_DEPRECATION = r"`torch\.jit\.\w+` is (deprecated|not supported in Python)"


def require_jit() -> None:
    if not all(hasattr(getattr(torch, "jit", None), name) for name in ("load", "trace_module")):
        raise TercetError(
            f"torch {torch.__version__} has no torch.jit, which TorchScript needs. "
            "Run `pip install 'torch<2.16'`, or use --format onnx."
        )


def require_cuda(index: int) -> None:
    if torch.version.cuda is None:
        raise CudaUnavailableError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        )
    if not torch.cuda.is_available():
        raise CudaUnavailableError("torch finds no GPU. Check the NVIDIA driver with `nvidia-smi`.")
    if index >= torch.cuda.device_count():
        raise CudaUnavailableError(
            f"There is no cuda:{index}; torch finds {torch.cuda.device_count()} GPUs."
        )


def gpu_memory(index: int) -> int:
    return int(torch.cuda.get_device_properties(index).total_memory)


def read_buffer(path: Path, name: str) -> Array:
    return _to_host(getattr(_load(path, "cpu"), name).float())


def _load(path: Path, device: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=JIT_DEPRECATION)
            return torch.jit.load(path, map_location=device)
    except torch.OutOfMemoryError as error:
        raise DeviceError(f"{path} does not fit on {device}. Try a lower precision.") from error
    except RuntimeError as error:
        raise BundleError(f"torch cannot load {path}: {brief(error)}") from error


class TorchGraphs:
    takes_many_tokens = True

    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        require_jit()
        if threads is not None:  # torch has one count for the whole process
            torch.set_num_threads(threads)
        network = bundle.manifest.network
        if network.self_cache is None:
            raise BundleError(f"The manifest of {bundle.folder} lacks the KV cache's shape.")
        self.device = device
        self._ports = standard_ports(
            network.self_cache.layers, network.has_encoder, bool(network.mel_bands)
        )
        self._module = _load(bundle.file(MODULE_FILE), device)

    def run(self, graph: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        ports = self._ports[graph]
        # Profiling would specialise each graph to shapes that never come again.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            tensors = [self.to_device(inputs[name]) for name in ports.inputs]
            return dict(zip(ports.outputs, getattr(self._module, graph)(*tensors), strict=True))

    def take_rows(self, tensors: Mapping[str, Any], rows: Array) -> dict[str, Any]:
        index = self.to_device(rows)
        return {name: tensor.index_select(0, index) for name, tensor in tensors.items()}

    def scores(self, logits: Any, places: Array) -> list[Scores]:
        rows = logits.flatten(0, 1)
        if len(places) != len(rows):
            rows = rows.index_select(0, self.to_device(places))
        return _Table(rows).ranked()

    def to_host(self, tensor: Any) -> Array:
        return _to_host(tensor)

    def trim(self) -> None:
        if self.device != "cpu":
            torch.cuda.empty_cache()

    def to_device(self, value: Any) -> torch.Tensor:
        return value if isinstance(value, torch.Tensor) else torch.from_numpy(value).to(self.device)


class _Table:
    """Logits on a device. It is its own mixer, since torch needs no graph for that."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.logits = logits
        self.place = f"torch {logits.device}"

    @property
    def mixer(self) -> "_Table":
        return self

    def row(self, index: int) -> Array:
        return _to_host(self.logits[index])

    def ranked(self) -> list[Scores]:
        """Only the candidates cross to the host."""
        values, ids = self.logits.topk(min(CANDIDATES, self.logits.shape[1]))
        total = self.logits.logsumexp(1)
        return split_scores(_to_host(ids), _to_host(values), _to_host(total), self)

    def mix(self, shares: Sequence[Share], vocab_size: int, mean: bool) -> list[Scores]:
        parts = [(x.weight, x.table.logits[x.rows].log_softmax(1)[:, :vocab_size]) for x in shares]
        total = torch.stack(
            [weight * (part.exp() if mean else part) for weight, part in parts]
        ).sum(0)
        return _Table(total.log() if mean else total).ranked()


def _to_host(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy()
