"""The engines that run a row, each in every configuration that can be its best."""

from collections.abc import Iterator

from benchmarks.engines.engine import Options, Setup
from benchmarks.rows import Row

_BULK_BATCHES = (16, 32, 64)


def contestants(row: Row, precision: str, threads: int) -> Iterator[tuple[str, Setup]]:
    for engine, label, settings in _configurations(row, precision, threads):
        setup = Setup(engine, row.model, precision, "", threads, settings=settings)
        yield f"{engine} {label}".strip(), setup


def _configurations(row: Row, precision: str, threads: int) -> Iterator[tuple[str, str, Options]]:
    yield "tercet", "", {}
    if row.name == "t5-small" and precision == "fp32":
        yield "tercet", "standard layout", {"layout": "standard"}
        yield "tercet", "TorchScript", {"format": "torchscript"}
    if precision != "int4":
        yield from (("ctranslate2", *x) for x in _ctranslate2(row, precision, threads))
    if row.decoder_only:
        yield "llamacpp", "", {"flash_attention": "off"}
        yield "llamacpp", "flash attention", {"flash_attention": "on"}
    if row.per_call > 1 or row.clients > 1:  # the rest are far slower here, and take minutes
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
    workers = {"workers": threads, "threads": 1}
    if row.clients > 1:
        yield f"{threads} workers", workers
        return
    share = row.per_call // threads
    for batch in [size for size in _BULK_BATCHES if size <= share] or [share] * bool(share):
        yield f"{threads} workers, batch {batch}", workers | {"batch": batch}
    if share < min(_BULK_BATCHES):
        yield "", {}
    if not share and precision == "int8":
        yield "1 thread", {"threads": 1}
