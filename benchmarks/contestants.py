"""The engines that run a row, each in every configuration that can be its best."""

from collections.abc import Iterator

from benchmarks.engines.engine import BULK_BATCH, Options, Setup
from benchmarks.rows import Row

_LARGEST_BATCH = 64


def contestants(row: Row, precision: str, threads: int) -> Iterator[tuple[str, Setup]]:
    for engine, label, settings in _configurations(row, precision, threads):
        setup = Setup(engine, row.model, precision, "", threads, settings=settings)
        yield f"{engine} {label}".strip(), setup


def _configurations(row: Row, precision: str, threads: int) -> Iterator[tuple[str, str, Options]]:
    yield "tercet", "", {}
    if row.name == "t5-small" and precision == "fp32":
        yield "tercet", "standard layout", {"layout": "standard"}
        yield "tercet", "TorchScript", {"format": "torchscript"}
    if row.decoder_only:
        yield "llamacpp", "", {}
    if row.clients > 1 or row.kind == "chat":  # no other peer batches calls or keeps prefixes
        return
    if precision != "int4":
        yield from (("ctranslate2", *x) for x in _ctranslate2(row, precision, threads))
    if row.per_call > 1:  # the rest are far slower in batches, and take minutes
        return
    if precision == "fp32":
        yield "eager", "", {}
    if row.decoder_only:
        yield "genai", "", {}
    elif not row.has_random_weights:
        yield "openvino", "", {}
        if precision == "fp32":
            yield "optimum", "", {}


def _ctranslate2(row: Row, precision: str, threads: int) -> Iterator[tuple[str, Options]]:
    """Single-threaded workers take batches side by side, if there is a batch for each."""
    share = row.per_call // threads
    largest = min(share, _LARGEST_BATCH // (2 if row.options.get("num_beams") else 1))
    for batch in (largest // 2, largest) if largest >= BULK_BATCH else [largest] * bool(largest):
        yield (
            f"{threads} workers, batch {batch}",
            {"workers": threads, "threads": 1, "batch": batch},
        )
    if largest < BULK_BATCH:
        yield "", {}
    if not share and precision == "int8":
        yield "1 thread", {"threads": 1}
