"""Whether ONNX Runtime can use a GPU here and, if not, what is missing."""

import contextlib
import ctypes
import io
import sys

from runtime.backends.sessions import CUDA_PROVIDER, ort
from runtime.core.errors import CudaUnavailableError, DeviceError


def require_cuda(device_id: int) -> None:
    count = gpu_count()
    if device_id >= count:
        raise CudaUnavailableError(f"There is no cuda:{device_id}; the driver finds {count} GPUs.")
    if CUDA_PROVIDER not in ort.get_available_providers():
        reinstall = (
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
        )
        if _installed("onnxruntime-gpu"):
            raise DeviceError(
                f"onnxruntime and onnxruntime-gpu are both installed, and the first hides the "
                f"second. {reinstall}"
            )
        raise CudaUnavailableError(f"This ONNX Runtime is the CPU-only wheel. {reinstall}")
    with contextlib.redirect_stdout(
        io.StringIO()
    ):  # what it cannot find, opening a session reports
        ort.preload_dlls()


def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise CudaUnavailableError(
            "There is no NVIDIA driver here. Install one that supports CUDA 13, or in a container "
            "pass the GPU in (`docker run --gpus all`)."
        ) from None
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise CudaUnavailableError(
            f"The NVIDIA driver finds no usable GPU (CUDA error {status}). "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    return count.value


def _installed(distribution: str) -> bool:
    from importlib import metadata  # slow to import

    return any(True for _ in metadata.distributions(name=distribution))
