"""Where a bundle came from: recording it in the manifest, and finding it again."""

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from convert.checkpoint.hub import Location
from convert.checkpoint.source import Checkpoint
from convert.errors import CheckpointError
from convert.settings import Settings
from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import Origin, Source


def source_record(checkpoint: Checkpoint, settings: Settings, destination: Path) -> Source:
    def origin(location: Location) -> Origin:
        name = location.name
        if location.is_folder:
            root = location.root.resolve()
            reachable = root.anchor == destination.anchor  # not so across Windows drives
            name = Path(os.path.relpath(root, destination)).as_posix() if reachable else root.name
        return Origin(
            name=name,
            is_folder=location.is_folder,
            commit=location.commit,
            subfolder=location.subfolder,
        )

    return Source(
        **msgspec.structs.asdict(origin(checkpoint.location)),
        model_type=checkpoint.model_type,
        sha256=checkpoint.sha256,
        base=origin(checkpoint.base) if checkpoint.base else None,
        tokenizer=origin(checkpoint.named_tokenizer) if checkpoint.named_tokenizer else None,
        merged=settings.merged,
    )


def recorded_source(bundle: Bundle, source: str | None, given: Settings) -> tuple[str, Settings]:
    """The source and settings that open the same files again, unless the caller names others."""
    recorded = bundle.manifest.source

    def address(origin: Origin, what: str) -> str:
        if not origin.name:
            raise CheckpointError(f"{bundle.folder} does not name its {what}. Pass --{what}.")
        if not origin.is_folder:
            return f"{origin.name}@{origin.commit}" if origin.commit else origin.name
        folder = (bundle.folder / origin.name).resolve()
        if not folder.is_dir():
            raise CheckpointError(f"The bundle's {what} is not at {folder}. Name it with --{what}.")
        return str(folder)

    if given.tokenizer is None and recorded.tokenizer is not None:
        given = replace(given, tokenizer=address(recorded.tokenizer, "tokenizer"))
    if source is not None:
        return source, given
    source = recorded.name if given.revision else address(recorded, "source")
    given = replace(given, subfolder=given.subfolder or recorded.subfolder)
    if given.base is None and not given.merged:
        base = address(recorded.base, "base") if recorded.base else None
        given = replace(given, base=base, merged=recorded.merged)
    return source, given
