"""Steps on a GPU, captured as CUDA graphs and replayed.

Replay repeats the same kernels on the same addresses. So work is padded up to a few shapes, and
each shape has buffers that are bound once and then written in place.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.device import Session, Value, ort
from runtime.backends.fast.cuda.memory import DeviceMemory
from runtime.backends.fast.kv_cache import power_of_two
from runtime.backends.fast.runner import Feed, RowRange, step_inputs, step_outputs
from runtime.core.arrays import Array
from runtime.core.errors import brief, warn
from runtime.core.scores import Scores

MAX_CAPTURES = 64  # for a model's lifetime: the CUDA provider frees them only with the session
_MAX_CAPTURED_TOKENS = 256  # larger passes spend little of their time on launching kernels
UNCAPTURED = -1


def run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class Captures:
    """A step graph's session, and how many more CUDA graphs it may capture."""

    def __init__(self, session: Session, enabled: bool) -> None:
        self.session = session
        self.enabled = enabled
        self._ids = itertools.count(1)

    def new_id(self) -> int:
        graph_id = next(self._ids) if self.enabled else UNCAPTURED
        return graph_id if graph_id <= MAX_CAPTURES else UNCAPTURED


class _Bucket(NamedTuple):
    binding: object
    inputs: dict[str, Value]
    outputs: list[Value]
    graph_id: int


class CudaRunner:
    def __init__(self, captures: Captures, memory: DeviceMemory, vocab_size: int) -> None:
        self._captures = captures
        self._memory = memory
        self._vocab_size = vocab_size
        self._buckets: dict[tuple[int, int], _Bucket] = {}

    def run(self, feeds: Sequence[Feed], rows: RowRange, is_only_pass: bool) -> list[Scores]:
        width = max(len(feed.nodes) for feed in feeds)
        shape = (power_of_two(rows.rows), power_of_two(width))
        cache, filled = rows.self_kv, max(feed.start for feed in feeds)
        # Padding is written to the cache too, so it needs rows and slots that no request has.
        has_room = is_only_pass and shape[0] <= cache.rows and filled + shape[1] <= cache.slots
        if not has_room or shape[0] * shape[1] > _MAX_CAPTURED_TOKENS:
            inputs = step_inputs(feeds, rows, width, rows.self_kv.slots)
            return self._run(self._new_bucket(inputs, rows, UNCAPTURED), inputs)
        rows = rows._replace(rows=shape[0])
        inputs = step_inputs(feeds, rows, shape[1], rows.self_kv.slots)
        inputs["scored"] = np.resize(inputs["scored"], shape[0] * shape[1])
        if shape not in self._buckets:
            self._buckets[shape] = self._new_bucket(inputs, rows, self._captures.new_id())
        bucket = self._buckets[shape]
        if bucket.graph_id == UNCAPTURED or not self._captures.enabled:
            return self._run(bucket._replace(graph_id=UNCAPTURED), inputs)
        try:
            return self._run(bucket, inputs)
        except Exception as error:  # a step writes the same slots each time, so it can run again
            self._captures.enabled = False
            scores = self._run(bucket._replace(graph_id=UNCAPTURED), inputs)
            warn(f"Decoding without CUDA graphs, which is slower: {brief(error)}")
            return scores

    def rescore(self, feed: Feed, row: RowRange) -> list[Scores]:
        return self.run([feed], row, is_only_pass=False)

    def unbind(self) -> None:
        for bucket in self._buckets.values():
            if bucket.graph_id != UNCAPTURED:
                with suppress(Exception):  # it is never replayed again either way
                    self._captures.session.release_captured_graph(bucket.graph_id)
        self._buckets = {}

    def _new_bucket(self, inputs: dict[str, Array], rows: RowRange, graph_id: int) -> _Bucket:
        gpu = self._memory.gpu
        buffers = {
            name: gpu.allocate(array.shape, array.dtype.type) for name, array in inputs.items()
        }
        binding, outputs = gpu.bind(self._captures.session, buffers), []
        rows.bind(binding)
        for name, (shape, dtype) in step_outputs(len(inputs["scored"]), self._vocab_size).items():
            outputs.append(gpu.allocate(shape, dtype))
            binding.bind_ortvalue_output(name, outputs[-1])
        return _Bucket(binding, buffers, outputs, graph_id)

    def _run(self, bucket: _Bucket, inputs: dict[str, Array]) -> list[Scores]:
        gpu = self._memory.gpu
        for name, array in inputs.items():
            gpu.upload(bucket.inputs[name], array)
        gpu.run(self._captures.session, bucket.binding, run_options(bucket.graph_id))
        return self._memory.scores(bucket.outputs)
