"""The fast layout's backend on a GPU."""

from typing import cast

from runtime.backends.fast.backend import _STEP, FastBackend
from runtime.backends.fast.cuda.memory import DeviceMemory
from runtime.backends.fast.cuda.runner import Captures, CudaRunner
from runtime.backends.fast.memory import Memory
from runtime.backends.fast.runner import Runner
from runtime.backends.sessions import Gpu
from runtime.bundle.folder import Bundle
from runtime.bundle.probe import prove
from runtime.core.errors import DeviceError, warn


class GpuBackend(FastBackend):
    """Proves itself as it loads: first with plain steps, then through capture and replay."""

    def __init__(self, bundle: Bundle, gpu: Gpu) -> None:
        super().__init__(bundle, gpu)
        probe = bundle.manifest.probe
        try:
            self.captures = Captures(self._open(_STEP, capture=True), enabled=False)
            prove(self, probe)
            self.captures.enabled = True
            prove(self, probe)
        except DeviceError as error:
            vars(self).pop("captures", None)  # its weights leave the device before the next come
            reason = str(error)
        else:
            return
        self.captures = Captures(self._open(_STEP), enabled=False)
        prove(self, probe)
        warn(f"Decoding without CUDA graphs, which is slower. With them: {reason}")

    def runner(self, graph: str = _STEP) -> Runner:
        return CudaRunner(self.captures, cast(DeviceMemory, self.memory), self.network.vocab_size)

    def _prepare(self) -> Memory:
        return DeviceMemory(self._bundle, cast(Gpu, self._processor))
