"""`tercet generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from runtime.commands.flags import (
    TEXT_FLAGS,
    Device,
    Encoding,
    Field,
    InputFormat,
    Threads,
    as_utf8,
    decoding_flags,
    option,
    options_from,
)
from runtime.commands.models import CacheBytes, Others, Weights, open_model
from runtime.core.errors import OptionError
from runtime.jobs.input import InputFile

SOME_FAILED_STATUS = 1


@decoding_flags(TEXT_FLAGS)
def generate(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    texts: Annotated[
        list[str] | None, typer.Argument(help="The inputs. Default: --input, or standard input.")
    ] = None,
    input: Annotated[Path | None, option("Text lines, JSONL or CSV; - for standard input.")] = None,
    output: Annotated[Path | None, option("Write here, and resume if run again.")] = None,
    input_format: InputFormat = None,
    field: Field = None,
    output_field: Annotated[str, typer.Option(help="The column or key to add.")] = "output",
    encoding: Encoding = "utf-8",
    others: Others = None,
    weights: Weights = None,
    method: Annotated[str | None, option("auto, mean, product, union or deepen.")] = None,
    templates: Annotated[
        list[str] | None, option("A member's own template; once for each.")
    ] = None,
    steps: Annotated[int | None, option("deepen's search steps.")] = None,
    learning_rate: Annotated[float | None, option("deepen's learning rate.")] = None,
    device: Device = "auto",
    threads: Threads = None,
    cache_bytes: CacheBytes = None,
    **flags: Any,
) -> None:
    """Generate text. Decoding options default to the checkpoint's.

    Exits 0 on success, 1 if some records of a file failed, and 2 on any other error.
    """
    options = options_from(flags, TEXT_FLAGS)
    ensemble = {
        "weights": weights,
        "method": method,
        "templates": as_utf8(templates),
        "steps": steps,
        "learning_rate": learning_rate,
    }
    if texts and (input or output):
        raise OptionError("Give either texts, or --input and --output for files.")
    model, identity = open_model(bundle, others, ensemble, device, threads, cache_bytes)
    with model:
        if texts:
            for result in model.generate(as_utf8(texts), **options):
                print(result if isinstance(result, str) else "\n".join(result))
            return
        from runtime.commands.file_job import run_file_job

        source, target = (None if str(path) == "-" else path for path in (input, output))
        file = InputFile(source, input_format, field, encoding)
        if run_file_job(model, file, target, output_field, options, identity):
            raise typer.Exit(SOME_FAILED_STATUS)
