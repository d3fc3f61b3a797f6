"""ONNX Runtime sessions, and the device that they compute on."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from runtime.backends.private_weights import private_weights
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

INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int8)": np.int8,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
}
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,  # fast graphs are fused already
    "constants": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_RUN_ONCE = ("encoder", "decoder_init")
_FATAL_ONLY = 4  # failures are raised; logging them too would print them twice
_LARGEST_FOLDED = 64 << 30  # at ONNX Runtime's 1 GiB, a large fp16 LM head is widened at every step

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _keep_inherited_sessions() -> None:
    """Freeing one in a forked child would wait for ever on threads that only the parent has."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


class Device(ABC):
    provider: str  # whose graphs it runs
    device_type: str
    device_id: int
    name: str
    threads: int

    @abstractmethod
    def open(self, graph: Path, optimize: Optimize = "none") -> Session: ...

    def run(self, session: Session, binding: Any, options: Any = None) -> None:
        session.run_with_iobinding(binding, options)

    def call(self, session: Session, **inputs: Array | Value) -> list[Value]:
        """Run a graph, and leave its outputs on the device."""
        binding = self.bind(session, inputs)
        for output in session.get_outputs():
            binding.bind_output(output.name, self.device_type, self.device_id)
        self.run(session, binding)
        return list(binding.get_outputs())

    def bind(self, session: Session, inputs: Mapping[str, Array | Value]) -> Any:
        """Arrays must be contiguous, and must outlive the run."""
        binding = session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):  # bind_cpu_input would refuse an optional input
                binding.bind_input(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
            else:
                binding.bind_ortvalue_input(name, value)
        return binding

    def put(self, array: Array) -> Value:
        return ort.OrtValue.ortvalue_from_numpy(array, self.device_type, self.device_id)

    def download(self, value: Value) -> Array:
        return np.asarray(value.numpy())

    def _options(self, optimize: Optimize) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = _LEVELS[optimize]
        options.add_session_config_entry(
            "optimization.constant_folding_max_output_size_in_bytes", str(_LARGEST_FOLDED)
        )
        # Shapes change at every step, and a plan kept for each would only take memory.
        options.enable_mem_pattern = False
        return options

    def _load(self, graph: Path, options: Any, provider: Any) -> Session:
        try:
            session = ort.InferenceSession(str(graph), options, [provider], enable_fallback=0)
        except Exception as error:  # its errors share no narrower base
            kind = BundleError if self.device_type == "cpu" else DeviceError
            raise kind(
                f"ONNX Runtime {ort.__version__} cannot load {graph} on {self.name}. Tercet needs "
                f"1.32 or later. ({brief(error)})"
            ) from error
        _sessions.add(session)
        return session


class Cpu(Device):
    provider = device_type = name = "cpu"
    device_id = 0

    def __init__(
        self,
        threads: int,
        weight_files: Sequence[Path] = (),
        shared: Mapping[str, Array] | None = None,
    ) -> None:
        """Its sessions copy what they need of `weight_files`, and all use the `shared` weights."""
        self.threads = threads
        self._weight_files = weight_files
        self._shared = {name: self.put(weight) for name, weight in (shared or {}).items()}

    def open(self, graph: Path, optimize: Optimize = "none") -> Session:
        options = self._options(optimize)
        # Sessions take turns, so idle threads spin only through the host's work between steps.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "300")
        if graph.stem in _RUN_ONCE:  # another session is next, and needs the cores
            options.add_session_config_entry("session.force_spinning_stop", "1")
            # A buffer that is planned for reuse is held until then, which takes half as much again.
            options.enable_mem_reuse = False
        for name, value in self._shared.items():
            options.add_initializer(name, value)
        with private_weights(options, self._weight_files):
            return self._load(graph, options, "CPUExecutionProvider")


def stopping_at_once() -> Any:
    """Options for a run that computes nothing, and fails in silence."""
    options = ort.RunOptions()
    options.terminate, options.log_severity_level = True, _FATAL_ONLY
    return options


def blank_inputs(session: Session) -> dict[str, Array]:
    """The smallest that pass a session's checks."""
    return {
        port.name: np.zeros(
            [size if isinstance(size, int) else 1 for size in port.shape], INPUT_TYPES[port.type]
        )
        for port in session.get_inputs()
    }


def shrink_arena(session: Session) -> None:
    """Return a CPU session's unused working memory to the system.

    ONNX Runtime does that only at the end of a run, so this starts one that stops at once.
    """
    options = stopping_at_once()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with suppress(Exception):  # it reports that it was stopped
        session.run(None, blank_inputs(session), options)
