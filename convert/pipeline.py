"""The stages of a conversion: read, describe, emit, validate, publish."""

import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from convert import families
from convert.checkpoint.opening import open_checkpoint
from convert.checkpoint.provenance import source_record
from convert.checkpoint.source import Checkpoint
from convert.checkpoint.tokenizers.writing import write_tokenizer
from convert.emit.formats import network_of, write_graphs
from convert.errors import ParityError, UnsupportedError
from convert.network.architecture import Architecture
from convert.parity.check import check_parity
from convert.parity.report import Report
from convert.parity.trials import trials_for
from convert.progress import Progress
from convert.publish import check_output, publishing
from convert.quantize.choose import choose_plan, exact_plan, wide_tables, with_int8_cache
from convert.quantize.plan import Plan
from convert.settings import Settings
from runtime.bundle.folder import Bundle, describe_file
from runtime.bundle.manifest import FORMAT_VERSION, Manifest, Precision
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
    destination, progress = shown.resolve(), Progress(stages=5, quiet=quiet)
    settings.settled()  # an impossible combination is refused before any download
    check_output(destination, force)

    with progress.stage(f"Reading {source}"):
        checkpoint = open_checkpoint(source, settings)
        families.check_family(family, checkpoint.model_type)
        settings = settings.settled(traced=families.must_trace(checkpoint))
        defaults, tokenizer = checkpoint.decoding_defaults(), checkpoint.tokenizer

    with progress.stage(f"Describing the {checkpoint.model_type} network", "layers") as count:
        architecture = None if families.must_trace(checkpoint) else families.describe(checkpoint)
        plan = _plan(checkpoint, architecture, settings, count)
        if settings.kv_cache == "int8" and not plan.cache_scales:
            raise UnsupportedError(
                "An int8 KV cache needs --precision int8 or int4, a checkpoint that is not GPTQ or "
                "AWQ, and a head size that is a multiple of 8."
            )

    with publishing(destination, force) as folder:
        with progress.stage("Writing graphs and weights", "B") as count:
            tokenizer_spec = write_tokenizer(tokenizer, folder)
            speech = checkpoint.speech.write(folder) if checkpoint.speech else None
            emitted, network = write_graphs(checkpoint, architecture, settings, plan, folder, count)
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                tercet_version=__version__,
                source=source_record(checkpoint, settings, destination),
                format=settings.format,
                layout=settings.layout or "fast",
                precision=plan.precision,
                kept_precise=plan.kept_precise(),
                graphs=emitted.graphs,
                embeddings=emitted.embeddings,
                files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
                network=network,
                tokenizer=tokenizer_spec,
                generation=defaults,
                speech=speech,
            )

        with progress.stage("Checking parity with eager mode", "checks") as count:
            report, probe = check_parity(
                Bundle(folder, manifest), checkpoint, settings, "cpu", count
            )
        progress.note(f"\n{report.table()}\n")
        if not report.passed:
            worst = f" The worst layers are {', '.join(plan.worst_layers)}." * bool(
                plan.worst_layers
            )
            worst += " --kv-cache fp32 may help too." * bool(plan.cache_scales)
            raise ParityError(f"{report.failure}{worst} No bundle was written.")

        with progress.stage(f"Publishing {shown}"):
            proven = msgspec.structs.replace(manifest, parity=report.record(), probe=probe)
            Bundle(folder, proven).save()
    return shown, report


def _plan(
    checkpoint: Checkpoint,
    architecture: Architecture | None,
    settings: Settings,
    count: Callable[[int], object],
) -> Plan:
    if architecture is None:
        return Plan()
    stored = checkpoint.stored_precision
    if stored and settings.layout == "fast" and settings.precision in (None, stored):
        return Plan(stored, as_stored=True, wide_tables=wide_tables(architecture))
    precision: Precision = settings.precision or "fp32"
    if precision == "fp32" and settings.layout != "fast":
        return Plan()
    trials = trials_for(checkpoint, checkpoint.tokenizer, network_of(architecture), settings, [])
    if precision == "fp32":
        return exact_plan(architecture, trials.prose_case())
    cases = trials.natural_cases(trials.reference, held_out=False)
    plan = choose_plan(architecture, precision, cases, count)
    if settings.kv_cache == "fp32":
        return plan
    return with_int8_cache(architecture, plan, cases, is_required=settings.kv_cache == "int8")
