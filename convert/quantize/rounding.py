"""How one matmul is quantized, as fitted to its calibration inputs."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from convert.network.blocks import Blocks
from convert.quantize.int4 import PREFERRED_BLOCK, main_directions, quantize_int4
from convert.quantize.int8 import Int8Weights, quantize_int8
from convert.quantize.rows import sample_rows
from convert.quantize.transforms import InputTransform
from runtime.bundle.manifest import Precision

_SAMPLED_OUTPUTS = 256
_ROWS_FOR_ERRORS = 4096
_WORTH = (0.8, 0.5)  # the share of the squared error that smoothing, then rotation, may leave


@dataclass(frozen=True, eq=False)
class Rounding:
    precision: Precision  # int8 or int4
    transform: InputTransform = field(default_factory=InputTransform)
    importance: Tensor | None = None  # for int4: the mean square of each transformed input
    block_size: int = PREFERRED_BLOCK  # for int4, at most
    directions: Tensor | None = None  # for int4's error compensation: the inputs' principal ones

    @classmethod
    def choices(cls, precision: Precision, weight: Tensor, x: Tensor) -> list["Rounding"]:
        """For a layer whose inputs are like `x`, the quickest to run first."""
        found = []
        for transform in InputTransform.choices(sample_rows(weight, _SAMPLED_OUTPUTS), x):
            squares = transform.inputs(x).square().sum(0)
            found.append(cls(precision, transform, squares / squares.mean().clamp(min=1e-30) + 0.1))
        return found

    def with_error_compensation(self, x: Tensor) -> "Rounding":
        """The same, with rounding errors that cancel each other on inputs like `x`."""
        return replace(self, directions=main_directions(self.transform.inputs(x)))

    def quantize(self, weight: Tensor) -> Blocks | Int8Weights:
        weight = self.transform.weights(weight)
        if self.precision == "int8":
            return quantize_int8(weight)
        return quantize_int4(weight, self.importance, self.block_size, self.directions)

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """What the CPU's kernels would make of `x @ weight.T`."""
        return self.quantize(weight).matmul(self.transform.inputs(x))

    def errors(self, weight: Tensor) -> Tensor:
        """The rounding error's deviation per unit of each input, in the 99th-percentile row."""
        rows = sample_rows(weight, _ROWS_FOR_ERRORS)
        errors = self.quantize(rows).dequantize() - self.transform.weights(rows)
        worst, smoothing = (
            errors.square().mean(1).quantile(0.99).sqrt(),
            self.transform.smoothing,
        )
        return worst.expand(weight.shape[1]) if smoothing is None else worst * smoothing


def fit_int4_head(head: Tensor, x: Tensor) -> Rounding:
    """For a centred LM head that only picks the shortlist."""
    return replace(Rounding.choices("int4", head, x)[-1], block_size=128)


def fit(choices: list[Rounding], weight: Tensor, x: Tensor) -> Rounding:
    """Smoothing and rotation each cost time, so each is chosen only if it cuts the error enough."""
    sample = sample_rows(weight, _SAMPLED_OUTPUTS)
    exact = x @ sample.T
    sizes = exact.square().sum(1).clamp_(min=1e-30)
    errors = [((own.matmul(x, sample) - exact).square().sum(1) / sizes).mean() for own in choices]
    best = 0
    for index, worth in enumerate(_WORTH[: len(choices) - 1], 1):
        best = index if errors[index] < worth * errors[best] else best
    return choices[best]


def centred(head: Tensor) -> Tensor:
    """The LM head's mean row changes no probability, and would only use up the integers' range."""
    return head - head.mean(0)
