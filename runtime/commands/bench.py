"""`tercet bench`: a bundle's speed on this machine."""

import json
import random
import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from runtime.bundle.manifest import Manifest
from runtime.commands.flags import (
    TEXT_FLAGS,
    Device,
    Encoding,
    Field,
    InputFormat,
    Threads,
    decoding_flags,
    options_from,
)
from runtime.core.errors import OptionError
from runtime.jobs.input import InputFile
from runtime.loading import load
from runtime.model import Model

_TEXTS = (
    "The ferry to the islands leaves at seven, so we should pack our bags tonight.",
    "Heavy rain closed the coast road on Monday, and the bridge will need a week of repairs.",
    "Prices rose by more than three percent last year, the central bank said.",
    "She has taught mathematics at the same school for almost thirty years.",
    "The committee postponed its vote after two members asked for more time to read the report.",
    "Nobody was hurt in the fire.",
    "Doctors advise people over sixty to be vaccinated before the winter begins.",
    "If the talks fail, the drivers will go on strike for three days from next Thursday.",
)
_ALONE, _IN_BULK, _NEW_TOKENS = 8, 128, 64


@decoding_flags(TEXT_FLAGS)
def bench(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    input: Annotated[
        Path | None, typer.Option(help="Your own inputs: text, JSONL, CSV or audio.")
    ] = None,
    input_format: InputFormat = None,
    field: Field = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    threads: Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Time a bundle: loading, one input at a time, and in bulk."""
    options = options_from(flags, TEXT_FLAGS)
    start = perf_counter()
    # The inputs repeat, and the prefix cache would flatter their times.
    with load(bundle, device, threads, prefix_cache=False) as model:
        figures = {"device": model.device, "load_seconds": round(perf_counter() - start, 3)}
        if model.bundle.manifest.speech is not None:
            figures |= _measure_speech(model, input, options)
        else:
            file = InputFile(input, input_format, field, encoding)
            own = file.first_inputs(_IN_BULK) if input else _built_in_inputs(model.bundle.manifest)
            short = {} if "max_length" in options else {"max_new_tokens": _NEW_TOKENS}
            figures |= _measure(model, list(islice(cycle(own), _IN_BULK)), short | options)
    if as_json:
        print(json.dumps(figures, indent=1))
    else:
        print("\n".join(f"{name.replace('_', ' '):<32} {value}" for name, value in figures.items()))


def _built_in_inputs(manifest: Manifest) -> Sequence[Any]:
    if manifest.tokenizer.kind != "none":
        return _TEXTS
    size = manifest.network.source_vocab_size or manifest.network.vocab_size
    ids = [x for x in range(min(size, 1000)) if x != manifest.generation.get("pad_token_id")]
    return [random.Random(text).choices(ids, k=len(text.split())) for text in _TEXTS]


def _measure_speech(model: Model, audio: Path | None, options: dict[str, Any]) -> dict[str, Any]:
    if audio is None:
        raise OptionError("This model reads audio. Name a recording with --input.")
    next(model.stream_segments(audio, **options), None)  # the first call touches cold memory
    figures = {}
    for name, batched in (("sequential", False), ("batched", True)):
        start = perf_counter()
        duration = model.transcribe(audio, batched=batched, **options).duration
        figures[f"{name}_times_real_time"] = round(duration / (perf_counter() - start), 1)
    return figures


def _measure(model: Model, texts: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    def timed(inputs: list[Any], **changes: Any) -> tuple[float, int]:
        start = perf_counter()
        results = model.search(inputs, scored=False, **(options | changes))
        return perf_counter() - start, sum(len(best.token_ids) for best, *_ in results)

    def median_ms(call: Callable[[Any], tuple[float, int]]) -> float:
        return round(1000 * statistics.median(call(text)[0] for text in texts[:_ALONE]), 1)

    timed(texts[:1])  # the first call touches cold memory
    alone = [timed([text]) for text in texts[:_ALONE]]
    seconds, tokens = timed(texts)
    return {
        "first_token_ms": median_ms(lambda text: timed([text], max_new_tokens=1)),
        "one_input_ms": round(1000 * statistics.median(time for time, _ in alone), 1),
        "one_at_a_time_tokens_per_second": round(
            sum(n for _, n in alone) / sum(t for t, _ in alone), 1
        ),
        "bulk_inputs_per_second": round(len(texts) / seconds, 1),
        "bulk_tokens_per_second": round(tokens / seconds, 1),
    }
