"""What the user asks of a conversion."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from convert.errors import UnsupportedError
from runtime.bundle.manifest import Format, Layout, Precision
from runtime.inputs.forms import Input

KVCache = Literal["auto", "int8", "fp32"]

_PRECISIONS: dict[tuple[Format, Layout], tuple[Precision, ...]] = {
    ("onnx", "fast"): ("fp32", "fp16", "int8", "int4"),
    ("onnx", "standard"): ("fp32",),
    ("torchscript", "standard"): ("fp32", "fp16", "bf16"),
}


@dataclass(frozen=True)
class Settings:
    format: Format = "onnx"
    layout: Layout | None = None  # fast where it can be
    precision: Precision | None = None  # fp32, or a quantized checkpoint's own
    samples: tuple[Input, ...] = ()  # the user's own inputs, for calibration and for parity
    audio_samples: tuple[Path, ...] = ()  # the same, for a speech model
    tolerance: float | None = None  # for fp32
    max_kl: float | None = None  # these two gate the other precisions
    min_agreement: float | None = None
    revision: str | None = None  # a branch, tag or commit on the hub
    subfolder: str | None = None
    tokenizer: str | None = None  # a folder or hub id, in place of the checkpoint's own
    base: str | None = None  # the same, in place of the model that an adapter names
    merged: bool = False  # the weights include the adapter beside them
    kv_cache: KVCache = "auto"  # int8 in an int8 or int4 bundle, if that loses little

    def settled(self, traced: bool = False) -> "Settings":
        """With its layout chosen, if the combination exists."""
        layout = self.layout or ("standard" if traced or self.format != "onnx" else "fast")
        if traced and (self.format, layout, self.precision or "fp32") != (
            "onnx",
            "standard",
            "fp32",
        ):
            raise UnsupportedError(
                "Tercet has no description of this architecture, so it can only be traced: "
                "use --format onnx --layout standard --precision fp32."
            )
        if (self.format, layout) not in _PRECISIONS:
            raise UnsupportedError(f"There is no {layout} layout for {self.format}; ONNX has both.")
        if (self.precision or "fp32") not in _PRECISIONS[self.format, layout]:
            able = [
                f"--format {format} --layout {other}"
                for (format, other), precisions in _PRECISIONS.items()
                if self.precision in precisions
            ]
            raise UnsupportedError(
                f"{self.format} in the {layout} layout cannot be {self.precision}. "
                f"For that, use {' or '.join(able) or 'another precision'}."
            )
        return replace(self, layout=layout)

    def default_output(self, source: str) -> Path:
        path = Path(source).expanduser()
        name = path.resolve().name if path.exists() else Path(source.partition("@")[0]).name
        parts = [name, *Path(self.subfolder or "").parts, self.format]
        if self.format == "onnx" and self.layout == "standard":
            parts.append(self.layout)
        if self.precision not in (None, "fp32"):
            parts.append(str(self.precision))
        return Path("models") / "-".join(parts)
