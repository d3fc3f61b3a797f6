"""Caches and logits on a GPU. Small graphs in the bundle do what NumPy does on the host."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from runtime.backends.batching import chunks
from runtime.backends.device import Value
from runtime.backends.fast.cuda.gpu import Gpu
from runtime.backends.fast.memory import Block, BlockShape, Move
from runtime.bundle.folder import Bundle
from runtime.core.arrays import Array
from runtime.core.scores import Scores, Share, split_scores

HELPER_GRAPHS = ("zeros", "move", "mix", "rank")

# Values in one run. ConstantOfShape counts them in an int32, and Gather in a float32.
MOST_ZEROED = 1 << 30
MOST_MOVED = 1 << 24


class DeviceMemory:
    def __init__(self, bundle: Bundle, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device_type = gpu.device_type
        self.device_id = gpu.device_id
        self.place = f"onnx {gpu.name}"
        self._sessions = {name: gpu.open(bundle.graph("cuda", name)) for name in HELPER_GRAPHS}

    def zeros(self, shape: BlockShape, dtype: np.dtype) -> Block:
        """Stored flat, as one vector for each slot of each head."""
        value = self._zeros(int(np.prod(shape[:-1])), shape.head_size)
        return Block(shape, dtype, value.data_ptr(), value)

    def copy(self, source: Block, target: Block, moves: Sequence[Move]) -> None:
        old = np.concatenate([_vectors(source.shape, move.row, move.slots) for move in moves])
        new = np.concatenate(
            [
                _vectors(target.shape, to_row, range(to_slot, to_slot + len(slots)))
                for _, slots, to_row, to_slot in moves
            ]
        )
        blocks = {"source": source.storage, "target": target.storage}
        # Within a row, slots only move down, so no part overwrites what a later one reads.
        for part in chunks(len(old), MOST_MOVED // source.shape.head_size):
            places = {"old": old[part], "new": new[part, None]}
            binding = self.gpu.bind(self._sessions["move"], blocks | places)
            binding.bind_ortvalue_output("moved", target.storage)
            self.gpu.run(self._sessions["move"], binding)

    def read(self, block: Block) -> Array:
        return self.gpu.download(block.storage).reshape(block.shape)

    def mix(self, shares: Sequence[Share], vocab_size: int, mean: bool) -> list[Scores]:
        total, is_mean = self._zeros(len(shares[0].rows), vocab_size), np.array(mean)
        for share in shares:
            (total,) = self.gpu.call(
                self._sessions["mix"],
                total=total,
                logits=share.table.value,
                rows=np.array(share.rows),
                log_sum_exps=np.array(share.log_sum_exps, np.float32)[:, None],
                weight=np.array(share.weight, np.float32),
                is_mean=is_mean,
            )
        return self.scores(self.gpu.call(self._sessions["rank"], total=total, is_mean=is_mean))

    def scores(self, outputs: Sequence[Value]) -> list[Scores]:
        """From a graph's top ids, top logits, log-sum-exp and logits. The last stay behind."""
        ids, values, log_sum_exps = map(self.gpu.download, outputs[:3])
        return split_scores(ids, values, log_sum_exps, _DeviceTable(outputs[3], self))

    def _zeros(self, rows: int, columns: int) -> Value:
        session, dtype = self._sessions["zeros"], np.dtype(np.float32)
        if rows * columns <= MOST_ZEROED:  # the session's own memory, which is freed with it
            return self.gpu.call(session, shape=np.array([rows, columns]))[0]
        value = self.gpu.allocate((rows, columns), dtype.type)
        for part in chunks(rows, MOST_ZEROED // columns):
            shape = np.array([part.stop - part.start, columns])
            address = value.data_ptr() + part.start * columns * dtype.itemsize
            binding = self.gpu.bind(session, {"shape": shape})
            binding.bind_output(
                "zeros", self.device_type, self.device_id, dtype, shape.tolist(), address
            )
            self.gpu.run(session, binding)
        return value


class _DeviceTable:
    def __init__(self, value: Value, memory: DeviceMemory) -> None:
        self.value = value
        self.mixer = memory

    def row(self, index: int) -> Array:
        row: Array = self._on_host[index]
        return row

    @cached_property
    def _on_host(self) -> Array:
        return self.mixer.gpu.download(self.value)


def _vectors(shape: BlockShape, row: int, slots: Sequence[int]) -> Array:
    """Where some slots of a row are in a flat block, for every tensor and head."""
    heads = (np.arange(shape.tensors)[:, None] * shape.rows + row) * shape.heads + np.arange(
        shape.heads
    )
    return np.asarray(heads.reshape(-1, 1) * shape.slots + np.array(slots, np.int64)).ravel()
