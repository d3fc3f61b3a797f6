"""The file of weights that a bundle's ONNX graphs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch

from runtime.bundle.manifest import Embeddings

WEIGHTS_FILE = "weights.bin"

_ALIGNMENT = 64  # mapped weights are read in place, by vector instructions


class WeightFile:
    """Writes each tensor once, as it is first used, so that only one is ever in memory."""

    def __init__(self, path: Path, on_write: Callable[[int], object]) -> None:
        self._name = path.name
        self._file = path.open("wb")
        self._on_write = on_write
        self._written: dict[str, onnx.TensorProto] = {}

    def put(self, key: str, tensor: torch.Tensor) -> str:
        self._written[key] = self._write(tensor.contiguous().numpy())
        return key

    def ensure(self, key: str, load: Callable[[], torch.Tensor]) -> str:
        return key if key in self._written else self.put(key, load())

    def initializer(self, key: str, name: str) -> onnx.TensorProto:
        """One that points into the file."""
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self._written[key])
        tensor.name = name
        return tensor

    def embeddings(self, key: str) -> Embeddings:
        """Where a table that is in the file can be read."""
        tensor = self._written[key]
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype: Any = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        return Embeddings(
            file=self._name,
            name=key,
            width=tensor.dims[1],
            dtype=dtype,
            offset=int(place["offset"]),
        )

    def _write(self, array: np.ndarray) -> onnx.TensorProto:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        place = {"location": self._name, "offset": self._file.tell(), "length": array.nbytes}
        self._file.write(array.data)
        self._on_write(array.nbytes)
        tensor = onnx.TensorProto(
            dims=array.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for name, value in place.items():
            tensor.external_data.add(key=name, value=str(value))
        return tensor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
