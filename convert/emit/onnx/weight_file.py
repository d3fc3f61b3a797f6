"""The file of weights that a bundle's ONNX graphs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch

from runtime.bundle.manifest import Embeddings

WEIGHTS_FILE = "weights.bin"

_ALIGNMENT = 64  # so that a runtime can map the weights, and read them by vector instructions


class WeightFile:
    """Writes each tensor once, as it is first used, so that only one is ever in memory."""

    def __init__(self, path: Path, on_write: Callable[[int], object]) -> None:
        self._name = path.name
        self._file = path.open("wb")
        self._on_write = on_write
        self._written: dict[str, ir.ExternalTensor] = {}

    def put(self, key: str, tensor: torch.Tensor) -> str:
        self._written[key] = self._write(key, tensor.contiguous().numpy())
        return key

    def ensure(self, key: str, load: Callable[[], torch.Tensor]) -> str:
        return key if key in self._written else self.put(key, load())

    def tensor(self, key: str, name: str) -> ir.ExternalTensor:
        """One that points into the file."""
        x = self._written[key]
        return ir.ExternalTensor(x.location, x.offset, x.length, x.dtype, shape=x.shape, name=name)

    def embeddings(self, key: str) -> Embeddings:
        """Where a table that is in the file can be read."""
        table: Any = self._written[key]
        return Embeddings(self._name, key, table.shape[1], table.dtype.numpy().name, table.offset)

    def _write(self, key: str, array: np.ndarray) -> ir.ExternalTensor:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self._file.write(array.data)
        self._on_write(array.nbytes)
        dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        return ir.ExternalTensor(self._name, offset, array.nbytes, dtype, shape=shape, name=key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
