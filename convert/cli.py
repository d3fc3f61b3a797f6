"""The `tercet` and `convert` commands. torch is imported only by those that need it."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from convert.errors import ParityError
from convert.parity.samples import read_samples
from convert.settings import Settings
from runtime.bundle import Format, Layout, Precision
from runtime.cli import add_commands
from runtime.commands.console import new_app, run_app, say

DRIFT_STATUS = 1

Samples = Annotated[
    Path | None, typer.Option(help="Your own inputs to check with: a text file, one on each line.")
]
Tolerance = Annotated[
    float | None, typer.Option(min=1e-9, max=1, help="The relative error that fp32 may have.")
]


def convert(
    family: Annotated[str, typer.Argument(help="t5, bart, llama, gpt2, a model_type, or auto.")],
    source: Annotated[str, typer.Argument(help="A checkpoint's folder, or a hub id.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: models/<name>-<format>.")
    ] = None,
    format: Annotated[Format, typer.Option()] = "onnx",
    layout: Annotated[Layout | None, typer.Option(help="Default: fast for ONNX.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: fp32.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing bundle.")] = False,
    samples: Samples = None,
    tolerance: Tolerance = None,
) -> None:
    """Convert a checkpoint to a bundle, and prove that it matches eager mode."""
    settings = Settings(
        format, layout, precision, read_samples(samples) if samples else (), tolerance
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    _quieten_libraries()
    from convert import pipeline

    try:
        folder, _ = pipeline.convert(family, source, output, settings, force=force, quiet=False)
    except ParityError as error:
        say(f"error: {error}")
        raise typer.Exit(DRIFT_STATUS) from None
    say("\nUse it from Python:")
    print(
        f'import runtime; print(runtime.generate({json.dumps(folder.as_posix(), ensure_ascii=False)}, "your text"))'
    )


def parity(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    source: Annotated[
        str | None, typer.Option(help="Default: where it was converted from.")
    ] = None,
    samples: Samples = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tolerance: Tolerance = None,
) -> None:
    """Compare a bundle with eager mode. Exits 0 on a pass, 1 on drift, 2 on any other error."""
    settings = Settings(samples=read_samples(samples) if samples else (), tolerance=tolerance)
    _quieten_libraries()
    from convert.parity.recheck import recheck

    report = recheck(bundle, source, settings, device, quiet=False)
    print(json.dumps(report.record(), indent=1, ensure_ascii=False) if as_json else report.table())
    if not report.passed:
        say(f"error: {report.failure}")
        raise typer.Exit(DRIFT_STATUS)


def main() -> None:
    app = new_app("Export Hugging Face text generators, prove parity, and run them fast.")
    app.command()(convert)
    app.command()(parity)
    add_commands(app)
    run_app(app)


def convert_main() -> None:
    app = new_app("")
    app.command(no_args_is_help=True)(convert)
    run_app(app)


def _quieten_libraries() -> None:
    """Their advice is about calls that Tercet makes, not the user."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # for downloads
