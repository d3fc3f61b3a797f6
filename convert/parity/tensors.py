"""Each graph's outputs against eager mode's, alone and in a padded batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convert.case import Case, request_for
from convert.parity.report import Check
from runtime.core.arrays import Array, log_sum_exp
from runtime.core.request import Request
from runtime.core.scores import Scores

CACHED_STEPS = 4

Tensors = dict[str, Array]


def scored_positions(case: Case) -> list[int]:
    """The last of the prefill, then each of the single steps after it."""
    return list(range(max(0, len(case.target) - 1 - CACHED_STEPS), len(case.target)))


def run_cases(backend: Any, cases: Sequence[Case]) -> list[Tensors]:
    """Take the cases through a backend together, as decoding would."""
    batch = backend.open()
    requests = [request_for(case) for case in cases]
    found: dict[Request, Tensors] = {request: {} for request in requests}
    if requests[0].source_length:
        encoded = backend.encode(requests)
        for request, states in zip(requests, encoded, strict=True):
            found[request]["last_hidden_state"] = states[: request.source_length]
    batch.admit(requests)
    steps = {
        request: request.tree.chain(case.target)[scored_positions(case)[0] :]
        for request, case in zip(requests, cases, strict=True)
    }
    logits: dict[Request, list[Array]] = {request: [] for request in requests}
    while steps:
        asks = {request: [nodes.pop(0)] for request, nodes in steps.items()}
        for request, (own,) in batch.step(asks).items():
            logits[request].append(_checked_logits(own))
        for request in [request for request, nodes in steps.items() if not nodes]:
            found[request] |= batch.tensors(request) | {"logits": np.stack(logits[request])}
            if request.features:
                tokens = cases[requests.index(request)].target
                scores = batch.align(request, tokens)
                found[request]["alignment"] = np.exp(scores - log_sum_exp(scores)[..., None])
            batch.release(request)
            del steps[request]
    return list(found.values())


def compare_tensors(
    expected: Sequence[Tensors], actual: Sequence[Tensors], tolerance: float
) -> Iterator[Check]:
    """One check for each kind of output, in the order of computation."""
    groups: dict[tuple[str, str], list[tuple[str, float, int]]] = {}
    for name in _in_order(expected[0].keys() | actual[0].keys()):
        if name not in expected[0] or name not in actual[0]:
            lacking = "The bundle" if name in expected[0] else "Eager mode"
            yield Check(*_kind(name), "missing", f"{lacking} has no tensor {name}.")
            return
        for want, got in zip(expected, actual, strict=True):
            length = want[name].shape[-2]
            groups.setdefault(_kind(name), []).append(
                (name, relative_error(want[name], got[name]), length)
            )
    for (graph, what), errors in groups.items():
        first = next((entry for entry in errors if not entry[1] <= tolerance), None)
        failure = first and (
            f"The {graph} graph differs from eager mode, first in {first[0]}: a relative error of "
            f"{first[1]:.2g} over {first[2]} tokens, where {tolerance:g} is allowed."
        )
        yield Check(graph, what, f"error {max(error for _, error, _ in errors):.1e}", failure)


def compare_chunked_encoder(backend: Any, case: Case, tolerance: float) -> Check:
    """The route that long sources take, against the whole pass that the other checks prove."""
    request, chunk = request_for(case), max(3, len(case.source) // 3)
    in_chunks = backend.encoder.encode_by_stages(request, chunk)
    error = relative_error(backend.encode([request]), in_chunks)
    failure = (
        f"The encoder graph differs when it runs in chunks: a relative error of {error:.2g}, "
        f"where {tolerance:g} is allowed."
    )
    result = f"error {error:.1e}"
    return Check("encoder", "in chunks", result, None if error <= tolerance else failure)


def compare_long_case(backend: Any, case: Case, expected: Array, tolerance: float) -> Check:
    error = relative_error(expected, run_cases(backend, [case])[0]["logits"])
    what = f"logits after {len(case.target)} tokens"
    failure = (
        f"The {what} differ from eager mode's: a relative error of {error:.2g}, "
        f"where {tolerance:g} is allowed."
    )
    result = f"error {error:.1e}"
    return Check("decoder_with_past", what, result, None if error <= tolerance else failure)


def relative_error(expected: Array, actual: Array) -> float:
    actual = actual[..., : expected.shape[-1]]  # a cache may pad its heads
    if actual.shape != expected.shape:
        return float("inf")
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite]) or np.isnan(actual).any():
        return float("inf")
    scale = np.abs(expected[finite]).max(initial=1e-30)
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / scale)


def _checked_logits(scores: Scores) -> Array:
    """The logits as decoding sees them: through the candidates and the log-sum-exp too."""
    logits = scores.logits().copy()
    shift = float(log_sum_exp(logits)) - scores.log_sum_exp
    rest = np.minimum(logits, scores.values[-1])
    rest[scores.ids] = scores.values
    return np.asarray(rest + shift)


def _kind(name: str) -> tuple[str, str]:
    return {
        "last_hidden_state": ("encoder", "hidden states"),
        "cross": ("decoder_init", "cross-attention KV cache"),
        "present": ("decoder_with_past", "self-attention KV cache"),
        "logits": ("decoder_with_past", "logits of cached steps"),
        "alignment": ("decoder", "attention for word times"),
    }[name.partition(".")[0]]


def _in_order(names: set[str]) -> list[str]:
    stages = ["last_hidden_state", "cross", "present", "logits", "alignment"]

    def place(name: str) -> tuple[int, int, str]:
        stage, *rest = name.split(".")
        return stages.index(stage), int(rest[0]) if rest else 0, name

    return sorted(names, key=place)
