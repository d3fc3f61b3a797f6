"""Whether ONNX Runtime can use a GPU here and, if not, what is missing."""

import contextlib
import ctypes
import io
import sys

from runtime.backends.device import ort
from runtime.backends.fast.cuda.gpu import CUDA_PROVIDER
from runtime.core.errors import CudaUnavailableError, DeviceError

_ERRORS_ONLY = 3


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
    # Each session would print warnings that no user can act on, whatever its own log level.
    ort.set_default_logger_severity(_ERRORS_ONLY)
    # Opening a session reports whatever this cannot find.
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def gpu_memory(device_id: int) -> int:
    """In bytes, used or not."""
    driver, device, size = _driver(), ctypes.c_int(), ctypes.c_size_t()
    status = driver.cuDeviceGet(ctypes.byref(device), device_id)
    if status := status or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device):
        raise DeviceError(f"The NVIDIA driver cannot read cuda:{device_id} (CUDA error {status}).")
    return size.value


def gpu_count() -> int:
    driver = _driver()
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise CudaUnavailableError(
            f"The NVIDIA driver finds no usable GPU (CUDA error {status}). "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    return count.value


def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise CudaUnavailableError(
            "There is no NVIDIA driver here. Install one that supports CUDA 13, or in a container "
            "pass the GPU in (`docker run --gpus all`)."
        ) from None


def _installed(distribution: str) -> bool:
    from importlib import metadata  # slow to import

    return any(True for _ in metadata.distributions(name=distribution))
