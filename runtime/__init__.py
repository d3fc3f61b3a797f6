"""Run Tercet bundles: bundle in, text out."""

from runtime.core.errors import (
    BundleError,
    DeviceError,
    InputError,
    OptionError,
    TercetError,
    TercetWarning,
    UnknownTextWarning,
)
from runtime.decoding.search import Hypothesis
from runtime.ensemble_model import Ensemble
from runtime.loading import load
from runtime.model import Model
from runtime.shortcut import generate
from runtime.tasks.transcription.transcript import Segment, Transcript, Word
from runtime.version import __version__

__all__ = [
    "BundleError",
    "DeviceError",
    "Ensemble",
    "Hypothesis",
    "InputError",
    "Model",
    "OptionError",
    "Segment",
    "TercetError",
    "TercetWarning",
    "Transcript",
    "UnknownTextWarning",
    "Word",
    "__version__",
    "generate",
    "load",
]
