"""The CUDA graphs and driver on the CPU provider, under the rules of CUDA graph replay."""

import threading

import numpy as np

from runtime.backends.device import Cpu
from runtime.backends.fast.cuda.backend import CudaBackend
from runtime.backends.fast.cuda.gpu import Gpu
from runtime.bundle.folder import Bundle
from runtime.core.budget import MemoryBudget
from runtime.core.optimizations import ALL
from runtime.inputs.processor import BundleProcessor
from runtime.model import BundleModel


class Binding:
    """Records what is bound, so that a capture can freeze it."""

    def __init__(self):
        self.calls = []
        self.reads_the_host = False

    def __getattr__(self, method):
        if not method.startswith("bind_"):
            raise AttributeError(method)
        return lambda *arguments: self.calls.append((method, arguments))

    def get_outputs(self):
        return self.last.get_outputs()


class Session:
    """The first run of a graph id executes several times. Later runs ignore their binding."""

    def __init__(self, gpu, session, capture):
        self._gpu, self._session, self._capture = gpu, session, capture
        self._frozen = {}
        self.get_outputs = session.get_outputs

    def io_binding(self):
        return Binding()

    def release_captured_graph(self, graph_id):
        self._frozen[graph_id] = None

    def run_with_iobinding(self, binding, options):
        graph_id = int(options.get_run_config_entry("gpu_graph_id")) if options else 0
        calls, times = list(binding.calls), 1
        if self._capture and graph_id != -1:
            assert not binding.reads_the_host, "a host copy"
            assert not any(m == "bind_output" and len(a) < 6 for m, a in calls), "no fixed output"
            if graph_id not in self._frozen:
                self._gpu.on_capture()
                self._frozen[graph_id], times = (calls, threading.get_ident()), 3
                self._gpu.captures += 1
            else:
                self._gpu.replays += 1
            calls, thread = self._frozen[graph_id]
            assert thread == threading.get_ident(), "a captured graph belongs to one thread"
            if times == 1 and self._gpu.replay_does_nothing:
                return
        binding.last = self._session.io_binding()
        for method, arguments in calls:
            getattr(binding.last, method)(*arguments)
        for _ in range(times):
            self._session.run_with_iobinding(binding.last)


class EmulatedGpu(Gpu):
    device_type = "cpu"
    replay_does_nothing = False

    def __init__(self):
        super().__init__(0)
        self.captures = self.replays = self.to_device = self.to_host = 0

    def on_capture(self):
        pass

    def open(self, graph, optimize="none", capture=False):
        return Session(self, Cpu(1).open(graph, optimize), capture)

    def bind(self, session, inputs):
        binding = super().bind(session, inputs)
        arrays = [value for value in inputs.values() if isinstance(value, np.ndarray)]
        binding.reads_the_host = bool(arrays)
        self.to_device += sum(array.nbytes for array in arrays)
        return binding

    def allocate(self, shape, dtype):
        value = super().allocate(shape, dtype)
        value.update_inplace(np.full(shape, 77, dtype))  # fresh device memory is not zeroed
        return value

    def upload(self, value, array):
        self.to_device += array.nbytes
        super().upload(value, array)

    def download(self, value):
        array = super().download(value).copy()
        self.to_host += array.nbytes
        return array


def load_on(gpu, folder, cache_bytes=8 << 30):
    bundle = Bundle.open(folder)
    processor = BundleProcessor.of(bundle)
    backend = CudaBackend(bundle, gpu, MemoryBudget(cache_bytes), ALL)
    return BundleModel(bundle, backend, processor, ALL)
