"""`tercet inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from runtime.bundle.folder import Bundle
from runtime.bundle.optimum import open_bundle
from runtime.core.errors import TercetError
from runtime.loading import load_unverified


def inspect(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a bundle, and check that its files are intact."""
    facts = _facts(open_bundle(bundle))
    print(json.dumps(facts, indent=1, ensure_ascii=False) if as_json else _table(facts))


def _facts(bundle: Bundle) -> dict[str, Any]:
    bundle.verify()
    manifest = bundle.manifest
    languages, speech = manifest.tokenizer.languages, manifest.speech
    return {
        "source": msgspec.to_builtins(manifest.source),
        "format_version": manifest.format_version,
        "tercet_version": manifest.tercet_version,
        "format": manifest.format,
        "layout": manifest.layout,
        "precision": manifest.precision,
        "kept_precise": manifest.kept_precise,
        "graphs": manifest.graphs,
        "bytes": sum(file.size for file in manifest.files.values()),
        "vocab_size": manifest.network.vocab_size,
        "defaults": manifest.generation | (speech.defaults if speech else {}),
        "languages": list(speech.languages if speech else languages.ids if languages else []),
        "parity": manifest.parity,
        "devices": _devices(bundle),
    }


def _devices(bundle: Bundle) -> dict[str, str]:
    """For each device, "usable" or why it is not."""
    found = {}
    for device in ("cpu", "cuda"):
        try:
            load_unverified(bundle, device).close()
            found[device] = "usable"
        except TercetError as error:
            found[device] = f"not usable. {error}"
    return found


def _origin(origin: dict[str, Any]) -> str:
    name = "@".join(filter(None, [origin["name"], origin["commit"]]))
    return f"{name}, in {origin['subfolder']}" if origin["subfolder"] else name


def _table(facts: dict[str, Any]) -> str:
    source, parity = facts["source"], facts["parity"] or {}
    rows = [
        ("source", f"{_origin(source)} ({source['model_type']})"),
        *[(part, _origin(source[part])) for part in ("base", "tokenizer") if source[part]],
        ("sha256", source["sha256"]),
        ("format", f"{facts['format']}, {facts['layout']} layout, {facts['precision']}"),
        (
            "written by",
            f"Tercet {facts['tercet_version']}, bundle format {facts['format_version']}",
        ),
        *[
            (f"graphs ({provider})", ", ".join(graphs))
            for provider, graphs in facts["graphs"].items()
        ],
        ("size", f"{facts['bytes'] / 1e6:,.1f} MB"),
        ("kept precise", ", ".join(f"{k} ({v})" for k, v in facts["kept_precise"].items())),
        ("defaults", ", ".join(f"{name}={value}" for name, value in facts["defaults"].items())),
        ("languages", " ".join(facts["languages"])),
        ("parity", str(parity.get("summary", "not recorded"))),
        *[("note", note) for note in parity.get("notes", ())],
        *facts["devices"].items(),
    ]
    return "\n".join(f"{label:<14} {value}" for label, value in rows if value)
