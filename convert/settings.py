"""What the user asks of a conversion."""

from dataclasses import dataclass
from pathlib import Path

from runtime.bundle import Format, Layout, Precision


@dataclass(frozen=True)
class Settings:
    format: Format = "onnx"
    layout: Layout | None = None  # fast for ONNX, standard for TorchScript
    precision: Precision | None = None
    samples: tuple[str, ...] = ()  # the user's own text for parity
    tolerance: float | None = None

    def default_output(self, source: str) -> Path:
        path = Path(source).expanduser()
        parts = [(path.resolve() if path.exists() else path).name, self.format]
        if self.format == "onnx" and self.layout == "standard":
            parts.append(self.layout)
        if self.precision not in (None, "fp32"):
            parts.append(str(self.precision))
        return Path("models") / "-".join(parts)
