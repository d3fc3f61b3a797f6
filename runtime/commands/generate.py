"""`tercet generate`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from runtime.commands.flags import Encoding, Field, InputFormat, options_from, with_decoding_flags
from runtime.core.errors import OptionError
from runtime.ensemble_model import Ensemble
from runtime.jobs.identity import bundle_identity
from runtime.jobs.input import InputFile
from runtime.loading import load
from runtime.model import Model

SOME_FAILED_STATUS = 1


def _option(summary: str, *names: str) -> Any:
    return typer.Option(*names, help=summary, show_default=False)


@with_decoding_flags
def generate(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    texts: Annotated[
        list[str] | None, typer.Argument(help="The inputs. Default: --input, or standard input.")
    ] = None,
    input: Annotated[
        Path | None, _option("Text lines, JSONL or CSV; - for standard input.")
    ] = None,
    output: Annotated[Path | None, _option("Write here, and resume if run again.")] = None,
    input_format: InputFormat = None,
    field: Field = None,
    output_field: Annotated[str, typer.Option(help="The column or key to add.")] = "output",
    encoding: Encoding = "utf-8",
    others: Annotated[
        list[Path] | None, _option("One more member of an ensemble.", "--with")
    ] = None,
    weights: Annotated[str | None, _option("The members' weights, such as 2,1.")] = None,
    method: Annotated[str | None, _option("auto, mean, product, union or deepen.")] = None,
    templates: Annotated[
        list[str] | None, _option("A member's own template; once for each.")
    ] = None,
    steps: Annotated[int | None, _option("deepen's search steps.")] = None,
    learning_rate: Annotated[float | None, _option("deepen's learning rate.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[int | None, _option("Default: the usable cores.")] = None,
    cache_bytes: Annotated[
        int | None, _option("Memory for KV caches. Default: a quarter of the device's.")
    ] = None,
    **flags: Any,
) -> None:
    """Generate text. Decoding options default to the checkpoint's.

    Exits 0 on success, 1 if some records of a file failed, and 2 on any other error.
    """
    options = options_from({name: _as_utf8(value) for name, value in flags.items()})
    given = {
        "weights": weights and _numbers(weights),
        "method": method,
        "templates": _as_utf8(templates),
        "steps": steps,
        "learning_rate": learning_rate,
    }
    ensemble: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if ensemble and not others:
        raise OptionError(
            f"--{next(iter(ensemble)).replace('_', '-')} is for an ensemble. Add --with."
        )
    if texts and (input or output):
        raise OptionError("Give either texts, or --input and --output for files.")
    members = [
        load(path, device, threads, cache_bytes=cache_bytes) for path in (bundle, *(others or ()))
    ]
    model: Model = Ensemble(members, **ensemble) if others else members[0]
    with model:
        if texts:
            for result in model.generate(_as_utf8(texts), **options):
                print(result if isinstance(result, str) else "\n".join(result))
            return
        from runtime.commands.file_job import run_file_job

        source, target = (None if str(path) == "-" else path for path in (input, output))
        file = InputFile(source, input_format, field, encoding)
        identity = [ensemble, *(bundle_identity(member.bundle.manifest) for member in members)]
        if run_file_job(model, file, target, output_field, options, identity):
            raise typer.Exit(SOME_FAILED_STATUS)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise OptionError(f"--weights takes numbers with commas between, not {text!r}.") from None


def _as_utf8(argument: Any) -> Any:
    """Python decodes arguments by the locale, which may be ASCII."""
    if isinstance(argument, list):
        return list(map(_as_utf8, argument))
    return (
        os.fsencode(argument).decode(errors="surrogateescape")
        if isinstance(argument, str)
        else argument
    )
