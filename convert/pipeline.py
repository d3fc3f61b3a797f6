"""The stages of a conversion: read, describe, emit, validate, publish."""

import os
from pathlib import Path

import msgspec

from convert import families
from convert.checkpoint.source import Checkpoint, open_checkpoint
from convert.checkpoint.tokenizers import write_tokenizer
from convert.emit.fast_layout import cache_shapes, write_fast
from convert.errors import ParityError
from convert.parity.check import check_parity
from convert.parity.report import Report
from convert.progress import Progress
from convert.publish import check_output, publishing
from convert.settings import Settings
from runtime.bundle import FORMAT_VERSION, Bundle, Manifest, Network, Source, describe_file
from runtime.version import __version__


def convert(
    family: str,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    settings: Settings = Settings(),  # noqa: B008 - it is frozen
    *,
    force: bool = False,
    quiet: bool = True,
) -> tuple[Path, Report]:
    """Convert a folder or hub id. Returns the bundle's folder and its parity report."""
    source = os.fspath(source)
    shown = Path(output).expanduser() if output is not None else settings.default_output(source)
    destination = shown.resolve()
    check_output(destination, force)
    progress = Progress(stages=5, quiet=quiet)

    with progress.stage(f"Reading {source}", unit=""):
        checkpoint = open_checkpoint(source)
        families.check_family(family, checkpoint.model_type)
        defaults, tokenizer = checkpoint.decoding_defaults(), checkpoint.tokenizer

    with progress.stage(f"Describing the {checkpoint.model_type} network", unit=""):
        architecture = families.describe(checkpoint)

    with publishing(destination, force) as folder:
        with progress.stage("Writing graphs and weights") as count:
            tokenizer_spec = write_tokenizer(tokenizer, folder)
            graphs = write_fast(architecture, folder, count)
            self_cache, cross_cache = cache_shapes(architecture)
            encoder = architecture.encoder
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                tercet_version=__version__,
                source=_source(checkpoint, destination),
                format=settings.format,
                layout="fast",
                precision="fp32",
                graphs=graphs,
                files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
                network=Network(
                    vocab_size=architecture.head.weight.shape[0],
                    source_vocab_size=encoder and encoder.embedding.shape[0],
                    source_positions=encoder and encoder.max_positions,
                    target_positions=architecture.decoder.max_positions,
                    self_cache=self_cache,
                    cross_cache=cross_cache,
                ),
                tokenizer=tokenizer_spec,
                generation=defaults,
            )

        with progress.stage("Checking parity with eager mode", unit=" checks") as count:
            report, probe = check_parity(
                Bundle(folder, manifest), checkpoint, settings, "cpu", count
            )
        progress.note(f"\n{report.table()}\n")
        if not report.passed:
            raise ParityError(f"{report.failure} No bundle was written.")

        with progress.stage(f"Publishing {shown}", unit=""):
            proven = msgspec.structs.replace(manifest, parity=report.record(), probe=probe)
            Bundle(folder, proven).save()
    return shown, report


def _source(checkpoint: Checkpoint, destination: Path) -> Source:
    location, name = checkpoint.location, checkpoint.location.name
    if location.is_folder:
        folder = location.folder.resolve()
        reachable = folder.anchor == destination.anchor  # not so across Windows drives
        name = Path(os.path.relpath(folder, destination)).as_posix() if reachable else folder.name
    return Source(
        name=name,
        is_folder=location.is_folder,
        model_type=checkpoint.model_type,
        sha256=checkpoint.sha256,
    )
