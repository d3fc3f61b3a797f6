"""The file of weights that a bundle's ONNX graphs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import torch

_ALIGNMENT = 64  # mapped weights are read in place, by vector instructions


class WeightFile:
    """Writes each tensor once, as it is first used, so that only one is ever in memory."""

    def __init__(self, path: Path, on_write: Callable[[int], object]) -> None:
        self._name = path.name
        self._file = path.open("wb")
        self._on_write = on_write
        self._written: dict[str, onnx.TensorProto] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._written

    def tensor(self, key: str, load: Callable[[], torch.Tensor]) -> onnx.TensorProto:
        """An initializer, named `key`, that points into the file."""
        if key not in self._written:
            self._written[key] = self._write(key, load().contiguous().numpy())
        return self._written[key]

    def _write(self, key: str, array: np.ndarray) -> onnx.TensorProto:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        place = {"location": self._name, "offset": self._file.tell(), "length": array.nbytes}
        self._file.write(array.data)
        self._on_write(array.nbytes)
        tensor = onnx.TensorProto(
            name=key,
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
