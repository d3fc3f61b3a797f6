"""GPTQ and AWQ checkpoints, read without their libraries."""

from functools import partial

import torch
from torch import Tensor

from convert.checkpoint.quantization_settings import Quantization
from convert.checkpoint.tensors import Stored, Tensors
from convert.errors import CheckpointError, UnsupportedError
from convert.network.blocks import BLOCK_SIZES, Blocks, block_size

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_COLUMNS = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}  # the field that holds each column
_SAMPLED_LAYERS = 8


def with_quantized_layers(tensors: Tensors, settings: Quantization, transposed: bool) -> Tensors:
    """Replace each layer's packed parts by a `.weight`, which is dequantized when it is read."""
    names = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    if not names:
        raise CheckpointError(
            f"The settings say {settings.format}, but the weights hold no quantized layer."
        )
    layers = {name: _Layer(name, tensors, settings) for name in names}
    _check_zero_points(list(layers.values()), settings)
    packed = {f"{name}.{part}" for name in names for part in _PARTS}
    found = {name: stored for name, stored in tensors.items() if name not in packed}
    for name, layer in layers.items():
        shape = (layer.inputs, layer.outputs) if transposed else (layer.outputs, layer.inputs)
        found[f"{name}.weight"] = Stored(shape, partial(layer.weight, transposed), layer.blocks)
    return found


class _Layer:
    def __init__(self, name: str, tensors: Tensors, settings: Quantization) -> None:
        self._name = name
        self._tensors = tensors
        self._settings = settings
        for part in ("qzeros", "scales"):
            if f"{name}.{part}" not in tensors:
                raise CheckpointError(f"The checkpoint lacks the weight {name}.{part}.")
        words, zeros, scales = (
            tensors[f"{name}.{x}"].shape for x in ("qweight", "qzeros", "scales")
        )
        fits = len(words) == len(zeros) == len(scales) == 2
        if fits:
            self.groups, self.outputs = scales
            # Read from the shapes, since a checkpoint may give some layers other settings.
            self.bits = 32 * zeros[1] // self.outputs
            is_awq = settings.format == "awq"
            self.inputs = words[0] * (1 if is_awq else 32 // max(self.bits, 1))
            columns = zeros[1] if is_awq else self.outputs
            fits = self.bits in (4, 8) and zeros[0] == self.groups and words[1] == columns
        if not fits:
            raise CheckpointError(
                f"{name} is not packed as {settings.bits}-bit {settings.format}: its qweight, "
                f"qzeros and scales are of shape {list(words)}, {list(zeros)} and {list(scales)}."
            )

    def weight(self, transposed: bool) -> Tensor:
        codes, scales, zeros, groups = self.unpack()
        weight = codes.float().sub_(zeros[:, groups]).mul_(scales[:, groups])
        return weight.T if transposed else weight

    def blocks(self) -> Blocks:
        """The columns sorted by group, and each group filled up to whole blocks."""
        codes, scales, zeros, groups = self.unpack()
        counts = groups.bincount(minlength=self.groups)
        size = block_size(int(counts.max()), BLOCK_SIZES[0])
        blocks_in = (counts + size - 1) // size
        group_of_block = torch.arange(self.groups).repeat_interleave(blocks_in)
        scales, zeros = scales[:, group_of_block], zeros[:, group_of_block]
        ranked = groups.argsort(stable=True)
        filled = blocks_in * size - counts
        places = torch.arange(self.inputs) + (filled.cumsum(0) - filled)[groups[ranked]]
        order = torch.zeros(len(group_of_block) * size, dtype=torch.int64).index_put_(
            (places,), ranked
        )
        if len(order) > self.inputs:  # a filler's code is the zero point, so it adds nothing
            filler = zeros.repeat_interleave(size, 1)
            codes = filler.index_copy_(1, places, codes[:, ranked])
        in_order = torch.equal(order[: self.inputs], torch.arange(self.inputs))
        if len(order) == self.inputs and not in_order:
            codes = codes[:, order]
        codes = codes.reshape(self.outputs, -1, size)
        plain = in_order and len(order) - self.inputs < size
        return Blocks(self.bits, codes, scales, zeros, self.inputs, None if plain else order)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Codes [outputs, inputs], scales and zeros [outputs, groups], and each input's group."""
        words, zero_words, settings = self._read("qweight"), self._read("qzeros"), self._settings
        if words.dtype != torch.int32 or zero_words.dtype != torch.int32:
            raise UnsupportedError(f"{self._name} is packed in {words.dtype}; Tercet reads int32.")
        if settings.format == "awq":
            columns = _AWQ_COLUMNS[self.bits]
            codes, zeros = (self._fields(x)[..., columns].flatten(1).T for x in (words, zero_words))
        else:
            codes = self._fields(words.T).flatten(1)
            if settings.format == "gptq" and settings.borrows:
                zero_words = zero_words + (0x11111111 if self.bits == 4 else 0x01010101)
            zeros = self._fields(zero_words).flatten(1).T
            if settings.format == "gptq" and not settings.borrows:
                zeros = (zeros + 1) & ((1 << self.bits) - 1)
        scales = self._read("scales").float().T
        if not scales.isfinite().all():
            raise CheckpointError(f"The weight {self._name}.scales holds NaN or infinity.")
        return codes, scales, zeros, self._group_of_inputs()

    def _group_of_inputs(self) -> Tensor:
        if f"{self._name}.g_idx" in self._tensors:
            groups = self._read("g_idx").long()
            if groups.shape != (self.inputs,) or groups.unique().tolist() != [*range(self.groups)]:
                raise CheckpointError(
                    f"{self._name}.g_idx does not spread the {self.inputs} inputs over the layer's "
                    f"{self.groups} groups (it may be all zeros), so the model would print "
                    "gibberish. Quantize it again."
                )
            return groups
        if self._settings.act_order and self.groups > 1:
            raise CheckpointError(f"The settings say desc_act, but {self._name}.g_idx is missing.")
        size = self._settings.group_size
        if size < 1 or -(-self.inputs // size) != self.groups:
            size = -(-self.inputs // self.groups)
        return torch.arange(self.inputs) // size

    def _fields(self, words: Tensor) -> Tensor:
        """[..., fields] of each word, lowest bits first."""
        fields = words.contiguous()[..., None].view(torch.uint8)
        if self.bits == 8:
            return fields
        return torch.stack([fields & 15, fields >> 4], -1).flatten(-2)

    def _read(self, part: str) -> Tensor:
        return self._tensors[f"{self._name}.{part}"].read()


def _check_zero_points(layers: list[_Layer], settings: Quantization) -> None:
    """Weights centre on zero. Zero points read in the wrong format shift them all by one step."""
    total = squares = count = 0.0
    offsets: set[int] = set()  # of the zero points, from the middle of their range
    for layer in layers[:: -(-len(layers) // _SAMPLED_LAYERS)]:
        codes, _, zeros, groups = layer.unpack()
        steps = codes[:256].float() - zeros[:256, groups]
        total, squares = total + float(steps.sum()), squares + float(steps.square().sum())
        count += steps.numel()
        offsets.update((1 << (layer.bits - 1)) - zero for zero in zeros.unique().tolist())
    shift, noise = total / count, squares**0.5 / count
    if offsets in ({1}, {-1}):  # symmetric weights, whose zero point is known exactly
        shift, noise = offsets.pop(), 0
    if abs(shift) > max(0.6, 5 * noise):
        other = {"gptq": "gptq_v2", "gptq_v2": "gptq"}.get(settings.format)
        cure = f' If so, set "checkpoint_format" to "{other}" in its settings.' if other else ""
        raise CheckpointError(
            f"The checkpoint is labelled {settings.format}, but its zero points disagree: read "
            f"that way, the weights are off by {shift:+.2f} steps on average. "
            f"It may be mislabelled.{cure}"
        )
