"""The model that a command runs: one bundle, or an ensemble of several."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from runtime.commands.flags import option
from runtime.core.errors import OptionError
from runtime.ensemble_model import Ensemble
from runtime.jobs.identity import bundle_identity
from runtime.loading import load
from runtime.model import Model

Others = Annotated[list[Path] | None, option("One more member of an ensemble.", "--with")]
Weights = Annotated[str | None, option("The members' weights, such as 2,1.")]
CacheBytes = Annotated[
    int | None, option("Memory for KV caches. Default: a quarter of the device's.")
]


def open_model(
    bundle: Path,
    others: Sequence[Path] | None,
    ensemble_flags: Mapping[str, Any],
    device: str,
    threads: int | None,
    cache_bytes: int | None,
) -> tuple[Model, list[object]]:
    """The model, and whatever tells it from another."""
    ensemble = {name: value for name, value in ensemble_flags.items() if value is not None}
    if ensemble.get("weights"):
        ensemble["weights"] = _numbers(ensemble["weights"])
    if ensemble and not others:
        flag = next(iter(ensemble)).replace("_", "-")
        raise OptionError(f"--{flag} is for an ensemble. Add --with.")
    members = [load(x, device, threads, cache_bytes=cache_bytes) for x in (bundle, *(others or ()))]
    identity = [ensemble, *(bundle_identity(member.bundle.manifest) for member in members)]
    return Ensemble(members, **ensemble) if others else members[0], identity


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise OptionError(f"--weights takes numbers with commas between, not {text!r}.") from None
