"""An eager model over a quantized checkpoint, which dequantizes one layer at a time."""

from typing import Any

import torch
from accelerate import init_empty_weights

from convert.checkpoint.tensors import Stored, Tensors
from convert.errors import CheckpointError


class _LazyLinear(torch.nn.Module):
    def __init__(self, stored: Stored, bias: torch.Tensor | None, transposed: bool) -> None:
        super().__init__()
        self._stored = stored
        self._transposed = transposed
        self.weight = torch.empty(0)  # T5 asks for its type
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self._stored.read()
        return torch.nn.functional.linear(x, weight.T if self._transposed else weight, self.bias)  # type: ignore[arg-type]


def lazy_model(auto_class: Any, config: Any, tensors: Tensors) -> Any:
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, module in list(model.named_modules()):
        stored = tensors.get(f"{name}.weight")
        if stored is not None and stored.blocks is not None:
            is_conv1d = not isinstance(module, torch.nn.Linear)
            model.set_submodule(name, _LazyLinear(stored, module.bias, is_conv1d))
    state = {name: tensors[name].read().float() for name in model.state_dict() if name in tensors}
    for tied, source in model.all_tied_weights_keys.items():
        if tied not in state and source in state:
            state[tied] = state[source]
    missing = model.load_state_dict(state, strict=False, assign=True).missing_keys
    if empty := [name for name in missing if model.state_dict()[name].is_meta]:
        raise CheckpointError(f"The checkpoint lacks the weight {empty[0]}.")
    return model
