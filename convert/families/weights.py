"""What a family's description uses to name its weights. Each is checked as it is named."""

from collections.abc import Sequence
from typing import get_args

import torch

from convert.checkpoint.tensors import Tensors
from convert.errors import CheckpointError, UnsupportedError
from convert.network.architecture import Activation, Linear, Norm, Weight

_HEAD = "lm_head.weight"
_ACTIVATION_ALIASES = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
        "gelu_tanh",
    ),
}


class Weights:
    def __init__(self, tensors: Tensors, tied_head: bool) -> None:
        self._tensors = tensors
        self._tied_head = tied_head  # whether the config lets the head and embeddings be one
        self._made: dict[str, Weight] = {}
        self._tables: list[Weight] = []

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def unused(self) -> set[str]:
        """The names in the file that the description has not asked for."""
        return set(self._tensors) - set(map(self._stored_name, self._made))

    def get(self, name: str, *shape: int) -> Weight:
        if name not in self:
            raise CheckpointError(f"The checkpoint lacks the weight {name}.")
        stored = self._tensors[self._stored_name(name)]
        if stored.shape != shape:
            raise CheckpointError(
                f"The weight {name} has shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}."
            )

        def load() -> torch.Tensor:
            tensor = stored.read()
            if not tensor.is_floating_point():
                raise UnsupportedError(f"The weight {name} is {tensor.dtype}, not floating point.")
            tensor = tensor.float()
            # A bias may ban a token with minus infinity. The sum is a quick test of the rest.
            if not tensor.sum().isfinite() and (tensor.isnan().any() or "bias" not in name):
                raise CheckpointError(f"The weight {name} holds NaN or infinity.")
            return tensor

        return self._made.setdefault(name, Weight(name, shape, load, stored.blocks))

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool) -> Linear:
        weight = self.get(f"{name}.weight", outputs, inputs)
        return Linear(name, weight, self.get(f"{name}.bias", outputs) if bias else None)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.get(f"{name}.weight", size), self.get(f"{name}.bias", size), epsilon)

    def rms_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.get(f"{name}.weight", size), None, epsilon)

    def embedding(self, names: Sequence[str], *shape: int, head: str = _HEAD) -> Weight:
        """The first of `names` in the file, which keeps any one of a set of tied weights."""
        choices = [*names, head] if self._tied_head else names
        return self._table(next((name for name in choices if name in self), names[0]), shape)

    def head(self, embedding: Weight, name: str = _HEAD) -> Weight:
        """The file's own head if it has one, whatever the config says of tying."""
        if self._tied_head and name not in self:
            return embedding
        return self._table(name, embedding.shape)

    def _table(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Equal tables are tied, and so stored once."""
        found = self.get(name, *shape)
        for other in self._tables:
            if other is found or (other.shape == shape and torch.equal(other.load(), found.load())):
                return other
        self._tables.append(found)
        return found

    def _stored_name(self, name: str) -> str:
        # A file saved from the base model lacks the prefix.
        bare = name.removeprefix("model.").removeprefix("transformer.")
        return name if name in self._tensors else bare


def activation(name: str) -> Activation:
    for known in get_args(Activation):
        if known == _ACTIVATION_ALIASES.get(name, name):
            return known  # type: ignore[no-any-return]
    raise UnsupportedError(f"Tercet's network lacks the activation {name!r}.")
