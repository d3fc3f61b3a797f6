"""Parity for a bundle that exists already."""

from dataclasses import replace
from pathlib import Path

from convert.checkpoint.opening import open_checkpoint
from convert.checkpoint.provenance import recorded_source
from convert.errors import CheckpointError
from convert.families import FAMILY_OF
from convert.parity.check import check_parity
from convert.parity.report import Check, Report
from convert.progress import Progress
from convert.settings import Settings
from runtime.bundle.optimum import open_bundle


def recheck(
    path: Path, source: str | None, settings: Settings, device: str, quiet: bool = True
) -> Report:
    bundle = open_bundle(path)
    altered = bundle.altered_files()  # they are run all the same, to find which graph they spoil
    recorded, progress = bundle.manifest.source, Progress(stages=2, quiet=quiet)
    source, settings = recorded_source(bundle, source, settings)
    with progress.stage(f"Reading {source}"):
        checkpoint = open_checkpoint(source, settings)
        if len({FAMILY_OF.get(x, x) for x in (checkpoint.model_type, recorded.model_type)}) > 1:
            raise CheckpointError(
                f"{source} is {checkpoint.model_type}, and the bundle is {recorded.model_type}."
            )
        if recorded.sha256 and checkpoint.sha256 != recorded.sha256:
            progress.note("note: these are not the weight files that the bundle was made from.")
    limits = (bundle.manifest.parity or {}).get("limits", {})
    unset = [
        name for name in ("tolerance", "max_kl", "min_agreement") if getattr(settings, name) is None
    ]
    settings = replace(settings, **{name: limits.get(name) for name in unset})
    with progress.stage("Checking parity with eager mode", "checks") as count:
        report, _ = check_parity(bundle, checkpoint, settings, device, count)
    if recorded.sha256:  # a folder from Optimum records no hashes
        failure = f"{', '.join(altered)} changed after conversion." if altered else None
        report.checks.append(Check("files", "hashes", "altered" if altered else "intact", failure))
    return report
