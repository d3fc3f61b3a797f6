"""The `tercet` and `convert` commands. torch is imported only by those that need it."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from convert.errors import ParityError
from convert.parity.samples import MOST_SAMPLES
from convert.settings import KVCache, Settings
from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import Format, Layout, Precision
from runtime.cli import add_commands
from runtime.commands.console import new_app, run_app, say
from runtime.commands.flags import Encoding, Field, InputFormat
from runtime.inputs.audio import AUDIO_SUFFIXES
from runtime.jobs.input import InputFile
from runtime.jobs.transcripts.places import recordings_in

DRIFT_STATUS = 1

Samples = Annotated[
    Path | None,
    typer.Option(
        help="Your own inputs to check with: text lines, JSONL, CSV, audio, or a folder of audio."
    ),
]
Revision = Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder in the source that has the model.")]
TokenizerSource = Annotated[
    str | None, typer.Option(help="The folder or hub id to take the tokenizer from.")
]
Base = Annotated[
    str | None, typer.Option(help="The folder or hub id of the model to merge an adapter into.")
]
Merged = Annotated[
    bool, typer.Option("--merged", help="The weights already include the adapter beside them.")
]
Tolerance = Annotated[
    float | None, typer.Option(min=1e-9, max=1, help="The relative error that fp32 may have.")
]
MaxKl = Annotated[
    float | None, typer.Option(min=0, help="The KL divergence that a lower precision may have.")
]
MinAgreement = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="The top-1 agreement that a lower precision needs."),
]


def convert(
    family: Annotated[
        str, typer.Argument(help="t5, bart, llama, gpt2, whisper, a model_type, or auto.")
    ],
    source: Annotated[str, typer.Argument(help="A checkpoint's folder, or a hub id.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: models/<name>-<format>.")
    ] = None,
    format: Annotated[Format, typer.Option()] = "onnx",
    layout: Annotated[Layout | None, typer.Option(help="Default: fast for ONNX.")] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="Default: fp32, or a GPTQ or AWQ checkpoint's own.")
    ] = None,
    kv_cache: Annotated[
        KVCache, typer.Option(help="For int8 and int4 on the CPU. auto: int8 if it loses little.")
    ] = "auto",
    force: Annotated[bool, typer.Option("--force", help="Replace an existing bundle.")] = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
    tokenizer: TokenizerSource = None,
    base: Base = None,
    merged: Merged = False,
    samples: Samples = None,
    input_format: InputFormat = None,
    field: Field = None,
    encoding: Encoding = "utf-8",
    tolerance: Tolerance = None,
    max_kl: MaxKl = None,
    min_agreement: MinAgreement = None,
) -> None:
    """Convert a checkpoint to a bundle, and prove that it matches eager mode."""
    settings = Settings(
        format,
        layout,
        precision,
        kv_cache=kv_cache,
        **_samples(InputFile(samples, input_format, field, encoding)),
        tolerance=tolerance,
        max_kl=max_kl,
        min_agreement=min_agreement,
        revision=revision,
        subfolder=subfolder,
        tokenizer=tokenizer,
        base=base,
        merged=merged,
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
    path = json.dumps(folder.as_posix(), ensure_ascii=False)
    manifest = Bundle.open(folder).manifest
    example = "[5, 6, 7]" if manifest.tokenizer.kind == "none" else '"your text"'
    call = f"generate({path}, {example})"
    if manifest.speech is not None:
        call = f'load({path}).transcribe("your.mp3").text'
    print(f"import runtime; print(runtime.{call})")


def parity(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    source: Annotated[
        str | None, typer.Option(help="Default: where it was converted from.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    tokenizer: TokenizerSource = None,
    base: Base = None,
    merged: Merged = False,
    samples: Samples = None,
    input_format: InputFormat = None,
    field: Field = None,
    encoding: Encoding = "utf-8",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tolerance: Tolerance = None,
    max_kl: MaxKl = None,
    min_agreement: MinAgreement = None,
) -> None:
    """Compare a bundle with eager mode. Exits 0 on a pass, 1 on drift, 2 on any other error."""
    settings = Settings(
        **_samples(InputFile(samples, input_format, field, encoding)),
        tolerance=tolerance,
        max_kl=max_kl,
        min_agreement=min_agreement,
        revision=revision,
        subfolder=subfolder,
        tokenizer=tokenizer,
        base=base,
        merged=merged,
    )
    _quieten_libraries()
    from convert.parity.recheck import recheck

    report = recheck(bundle, source, settings, device, quiet=False)
    print(json.dumps(report.as_json(), indent=1, ensure_ascii=False) if as_json else report.table())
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


def _samples(file: InputFile) -> dict[str, Any]:
    if file.path is None:
        return {}
    if file.path.is_dir():
        return {"audio_samples": tuple(recordings_in(file.path))}
    if file.path.suffix.lower() in AUDIO_SUFFIXES:
        return {"audio_samples": (file.path,)}
    return {"samples": tuple(file.first_inputs(MOST_SAMPLES))}


def _quieten_libraries() -> None:
    """Their advice is about calls that Tercet makes, not the user."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # for downloads
