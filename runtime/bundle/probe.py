"""The manifest's probe: recorded on the CPU, and replayed to prove another device."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from runtime.bundle.manifest import Network, Probe
from runtime.core.errors import DeviceError, brief
from runtime.core.options import Options
from runtime.core.request import FRAMES_PER_POSITION, Features, Request
from runtime.core.scores import Scores
from runtime.core.step import Backend

_KEPT = 4  # tokens at each step


class Provable(Backend, Protocol):
    network: Network


def record_probe(
    backend: Provable, source: list[int], target: list[int], tolerance: float
) -> Probe:
    ids, log_probs = [], []
    for scores in _steps(backend, source, target):
        ids.append(scores.ids[:_KEPT].tolist())
        log_probs.append([round(scores.log_prob(token), 5) for token in ids[-1]])
    return Probe(
        source=source, target=target, top_ids=ids, top_log_probs=log_probs, tolerance=tolerance
    )


def prove(backend: Provable, probe: Probe | None) -> None:
    """Refuse a backend whose scores are not those that the bundle gave when it was validated."""
    if probe is None:
        return  # the bundle is still being validated
    try:
        error = _largest_error(backend, probe)
    except Exception as failure:  # from ONNX Runtime or torch
        raise DeviceError(
            f"The bundle does not run on {backend.device}: {brief(failure)}"
        ) from failure
    if not error <= probe.tolerance:
        raise DeviceError(
            f"On {backend.device} the bundle's scores are off by {error:.2g}, where "
            f"{probe.tolerance:g} is allowed, so it would give wrong text. Use device='cpu', or "
            "another release of the driver or of the library that runs it."
        )


def _largest_error(backend: Provable, probe: Probe) -> float:
    steps = zip(_steps(backend, probe.source, probe.target), probe.top_ids, strict=False)
    found = [[scores.log_prob(token) for token in ids] for scores, ids in steps]
    return float(np.abs(np.subtract(found, probe.top_log_probs)).max())


def _steps(backend: Provable, source: list[int], target: Sequence[int]) -> Iterator[Scores]:
    """Two tokens at once and then one at a time, so that both kinds of step run."""
    request = Request(source, list(target[:1]), 1, len(target) + 1, Options())
    request.features = _pattern(backend.network)
    batch = backend.open()
    batch.admit([request])
    for node in request.tree.chain(target)[1:]:
        yield batch.step({request: [node]})[request][0]
    batch.release(request)


def _pattern(network: Network) -> Features | None:
    """A speech model's source is too large to record, so it is always these stripes."""
    if not (network.mel_bands and network.source_positions):
        return None
    bands, frames = np.ogrid[: network.mel_bands, : FRAMES_PER_POSITION * network.source_positions]
    return Features.of_spectrogram(((bands + frames) % 32 / 32 - 0.5).astype(np.float32))
