"""ONNX Runtime sessions, and the device that they compute on."""

import ctypes
import os
import threading
import weakref
from pathlib import Path
from typing import Any, Literal

import numpy as np

from runtime.core.arrays import Array
from runtime.core.errors import BundleError, DeviceError, TercetError, brief

# ONNX Runtime's own builds report to Microsoft, from a thread that hangs a forked child at exit.
# It decides as it is imported, so an app that imported it first, or set this, keeps its choice.
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_app_decided = _NO_TELEMETRY in os.environ
os.environ.setdefault(_NO_TELEMETRY, "1")
try:
    import onnxruntime as ort
except ImportError as error:
    raise TercetError(
        "ONNX Runtime is not installed. Run `pip install onnxruntime`, "
        "or `pip install onnxruntime-gpu` for CUDA."
    ) from error
finally:
    if not _app_decided:
        del os.environ[_NO_TELEMETRY]

Session = Any  # ONNX Runtime ships no types
Value = Any  # an OrtValue
Optimize = Literal["none", "constants", "all"]

CUDA_PROVIDER = "CUDAExecutionProvider"

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,  # fast graphs are fused already
    "constants": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_RUN_ONCE = ("encoder", "decoder_init")
_FATAL_ONLY = 4  # failures are raised; logging them too would print them twice

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _keep_inherited_sessions() -> None:
    """Freeing one in a forked child would wait for ever on threads that only the parent has."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    Gpu.one_at_a_time = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


class Cpu:
    provider = "cpu"  # whose graphs it runs
    device_type = "cpu"
    device_id = 0
    name = "cpu"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._shared: dict[str, Value] = {}

    def share(self, name: str, weight: Array) -> None:
        """Have the sessions opened from now on read this, and not each map it from the file."""
        self._shared[name] = ort.OrtValue.ortvalue_from_numpy(weight)

    def open(self, graph: Path, optimize: Optimize = "none", capture: bool = False) -> Session:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = _LEVELS[optimize]
        # Sessions take turns, so idle threads spin only through the host's work between steps.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "300")
        if graph.stem in _RUN_ONCE:  # another session is next, and needs the cores
            options.add_session_config_entry("session.force_spinning_stop", "1")
        # Shapes change at every step, and a plan kept for each would only take memory.
        options.enable_mem_pattern = False
        for name, value in self._shared.items():
            options.add_initializer(name, value)
        try:
            session = ort.InferenceSession(
                str(graph), options, providers=self._providers(capture), enable_fallback=0
            )
        except Exception as error:  # its errors share no narrower base
            kind = BundleError if self.device_type == "cpu" else DeviceError
            raise kind(
                f"ONNX Runtime {ort.__version__} cannot load {graph} on {self.name}. Tercet needs "
                f"1.32 or later. ({brief(error)})"
            ) from error
        _sessions.add(session)
        return session

    def run(self, session: Session, binding: Any, options: Any = None) -> None:
        session.run_with_iobinding(binding, options)

    def call(self, session: Session, **inputs: Array | Value) -> list[Value]:
        """Run a graph, and leave its outputs on the device."""
        binding = self.bind(session, inputs)
        for output in session.get_outputs():
            binding.bind_output(output.name, self.device_type, self.device_id)
        self.run(session, binding)
        return list(binding.get_outputs())

    def bind(self, session: Session, inputs: dict[str, Array | Value]) -> Any:
        binding = session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        return binding

    def download(self, value: Value) -> Array:
        return np.asarray(value.numpy())

    def _providers(self, capture: bool) -> list[Any]:
        return ["CPUExecutionProvider"]


class Gpu(Cpu):
    provider = "cuda"
    device_type = "cuda"

    # While one thread captures a graph, CUDA fails the calls of every other.
    one_at_a_time = threading.RLock()

    def __init__(self, device_id: int) -> None:
        super().__init__(threads=1)
        self.device_id = device_id
        self.name = f"cuda:{device_id}"

    def open(self, graph: Path, optimize: Optimize = "none", capture: bool = False) -> Session:
        with self.one_at_a_time:
            session = super().open(graph, optimize, capture)
        if self.device_type == "cuda" and CUDA_PROVIDER not in session.get_providers():
            # A provider that fails to load is only logged, and the session runs on the CPU.
            raise DeviceError(
                f"ONNX Runtime cannot load its CUDA {ort.cuda_version} libraries (cudart, cuBLAS "
                "and cuRAND). Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            )
        return session

    def run(self, session: Session, binding: Any, options: Any = None) -> None:
        with self.one_at_a_time:
            super().run(session, binding, options)

    def bind(self, session: Session, inputs: dict[str, Array | Value]) -> Any:
        with self.one_at_a_time:  # binding a host array copies it to the device
            return super().bind(session, inputs)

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

    def _providers(self, capture: bool) -> list[Any]:
        # TF32 is on by default, and keeps only 10 bits of an fp32 product's inputs.
        options = {"device_id": self.device_id, "use_tf32": 0, "enable_cuda_graph": int(capture)}
        return [(CUDA_PROVIDER, options)]
