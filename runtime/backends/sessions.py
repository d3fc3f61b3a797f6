"""Opening ONNX Runtime sessions on a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import BundleError, TercetError, brief

try:
    import onnxruntime as ort
except ImportError as error:
    raise TercetError(
        "ONNX Runtime is not installed. Run `pip install onnxruntime`, "
        "or `pip install onnxruntime-gpu` for CUDA."
    ) from error

Session = Any  # ONNX Runtime ships no types

_FATAL_ONLY = 4  # failures are raised; logging them too would print them twice


@dataclass(frozen=True)
class Placement:
    """Where sessions compute."""

    device_type: str  # "cpu" or "cuda"
    device_id: int
    threads: int

    @property
    def name(self) -> str:
        return "cpu" if self.device_type == "cpu" else f"cuda:{self.device_id}"

    def open(self, graph: Path | bytes, optimize: bool = False) -> Session:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY
        # Sessions take turns, so one's idle threads must soon leave the cores to the next.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
        # Shapes change at every step, and a plan kept for each would only take memory.
        options.enable_mem_pattern = False
        if not optimize:  # fast graphs are fused already
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = graph if isinstance(graph, bytes) else str(graph)
        try:
            return ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # its errors share no narrower base
            raise BundleError(
                f"ONNX Runtime {ort.__version__} cannot load {graph!s:.200}: {brief(error)}"
            ) from error
