"""A GPU as a device of ONNX Runtime's CUDA provider."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.backends.device import Device, Optimize, Session, Value, ort
from runtime.core.arrays import Array
from runtime.core.errors import DeviceError

CUDA_PROVIDER = "CUDAExecutionProvider"


class Gpu(Device):
    provider = device_type = "cuda"
    threads = 1

    # While one thread captures a graph, CUDA fails the calls of every other.
    one_at_a_time = threading.RLock()

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self.name = f"cuda:{device_id}"

    def open(self, graph: Path, optimize: Optimize = "none", capture: bool = False) -> Session:
        # TF32 is on by default, and keeps only 10 bits of an fp32 matmul's inputs.
        settings = {"device_id": self.device_id, "use_tf32": 0, "enable_cuda_graph": int(capture)}
        with self.one_at_a_time:
            session = self._load(graph, self._options(optimize), (CUDA_PROVIDER, settings))
        if CUDA_PROVIDER not in session.get_providers():
            # A provider that fails to load is only logged, and the session runs on the CPU.
            raise DeviceError(
                f"ONNX Runtime cannot load its CUDA {ort.cuda_version} libraries (cudart, cuBLAS "
                "and cuRAND). Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            )
        return session

    def run(self, session: Session, binding: Any, options: Any = None) -> None:
        with self.one_at_a_time:
            super().run(session, binding, options)

    def bind(self, session: Session, inputs: Mapping[str, Array | Value]) -> Any:
        with self.one_at_a_time:  # binding a host array copies it to the device
            return super().bind(session, inputs)

    def put(self, array: Array) -> Value:
        with self.one_at_a_time:
            return super().put(array)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Value:
        with self.one_at_a_time:
            return ort.OrtValue.ortvalue_from_shape_and_type(
                shape, dtype, self.device_type, self.device_id
            )

    def upload(self, value: Value, array: Array) -> None:
        with self.one_at_a_time:
            value.update_inplace(array)

    def download(self, value: Value) -> Array:
        with self.one_at_a_time:
            return super().download(value)


def _renew_lock() -> None:
    Gpu.one_at_a_time = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
