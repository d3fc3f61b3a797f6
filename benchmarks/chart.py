"""The comparison as a picture."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_COLOURS = {"fp32": "#1f5f9e", "int8": "#d9822b", "int4": "#5a9e5a"}
_GOAL = 2


def draw(figures: Sequence[Mapping[str, Any]], path: Path) -> None:
    """A bar for each of `benchmarks.compare`'s figures that had a peer."""
    figures = [entry for entry in figures if entry["ratio"]]
    labels = [f"{entry['row']}, {entry['precision']}" for entry in figures]
    ceilings = [
        entry["ratio"] * statistics.median(entry["results"][0]["seconds"]) / entry["least_seconds"]
        for entry in figures
    ]
    figure = Figure(figsize=(7.5, 1.2 + 0.3 * len(figures)), layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, ceilings, color="#e4e4e4", label="if only the matmuls took time")
    for place, entry in enumerate(figures):
        axes.barh(place, entry["ratio"], color=_COLOURS[entry["precision"]])
        axes.text(0.05, place, f"{entry['ratio']:.2f}x", color="white", va="center")
    axes.axvline(1, color="black", linewidth=0.8, label="the fastest peer")
    axes.axvline(_GOAL, color="black", linewidth=0.8, linestyle="--", label="the goal")
    axes.set_xlabel("Tercet's speed, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tercet"}):
        figure.savefig(path, metadata={"Date": None})
