"""Tercet beside its peers, interleaved in one run: `make bench`."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import sacrebleu

from benchmarks.ceiling import Machine, least_seconds
from benchmarks.chart import draw
from benchmarks.contestants import contestants
from benchmarks.engines import ENGINES
from benchmarks.engines.engine import Setup
from benchmarks.processes import LOG, Worker, checked_out, eager_outputs
from benchmarks.rows import OWN_CORPUS, ROWS, Output, Work, read_corpus
from runtime.backends.resources import default_threads

_OURS = ("tercet", "commit")
# A peer is timed no further once it is this much slower than the best, after one round and two.
_OUTCLASSED = (1.4, 1.15)
_SAME_SCORE = 1e-4  # of a target's mean log-probability


@dataclass
class Result:
    label: str
    engine: str
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0
    identical: int = 0
    chrf: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(
    entries: Sequence[tuple[str, Setup]],
    work: Work,
    rounds: int,
    expected: list[Output] | None,
) -> tuple[list[Result], list[Output]]:
    """Time the entries in turn. `expected` is eager mode's output, if it is known already."""
    workers, outputs = _ready_workers(entries, work), {}
    results = {label: Result(label, setup.engine) for label, setup in entries if label in workers}
    for index in range(rounds):
        for label, worker in workers.items():
            seconds, outputs[label] = worker.run(work)
            results[label].seconds.append(seconds)
        best = min((x.median for x in results.values() if x.engine not in _OURS), default=1e9)
        for label in [x for x in workers if results[x].engine not in _OURS]:
            if results[label].median > _OUTCLASSED[min(index, 1)] * best:
                results[label].peak_mb = workers.pop(label).close()
    for label, worker in workers.items():
        results[label].peak_mb = worker.close()
    expected = outputs.get("eager", expected) or eager_outputs(entries[0][1], work)
    for label, result in results.items():
        result.identical = sum(map(_agree, outputs[label], expected))
        if work.kind != "scoring":
            result.chrf = sacrebleu.corpus_chrf(outputs[label], [expected]).score
    return list(results.values()), expected


def _ready_workers(entries: Sequence[tuple[str, Setup]], work: Work) -> dict[str, Worker]:
    """They load side by side, and then warm up in turn."""
    workers: dict[str, Worker] = {}
    for label, setup in entries:
        with _leaving_out_a_failed_peer(label, setup, workers):
            workers[label] = Worker(setup)
    for label, setup in [entry for entry in entries if entry[0] in workers]:
        with _leaving_out_a_failed_peer(label, setup, workers):
            workers[label].run(work.warm_up())
    return workers


@contextmanager
def _leaving_out_a_failed_peer(
    label: str, setup: Setup, workers: dict[str, Worker]
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        if setup.engine in _OURS:
            raise
        workers.pop(label, None)
        print(f"{label} does not run this row; see {LOG}", file=sys.stderr)


def _agree(output: Output, expected: Output) -> bool:
    if isinstance(output, float) and isinstance(expected, float):
        return abs(output - expected) <= _SAME_SCORE
    return str(output).strip() == str(expected).strip()


def show(title: str, results: Sequence[Result], count: int) -> float | None:
    """Print a row's table, and return how many times as fast as the fastest peer Tercet is."""
    ours = results[0].median
    print(f"\n{title}\n  {'':<34}  median  spread  ÷ Tercet      peak  as eager mode")
    for x in results:
        spread = (max(x.seconds) - min(x.seconds)) / x.median
        print(
            f"  {x.label:<34}{x.median:>6.2f} s {spread:>7.0%} {x.median / ours:>8.2f}x "
            f"{x.peak_mb:>6.0f} MB  {x.identical} of {count}"
            + ("" if x.chrf is None else f", chrF {x.chrf:.1f}"),
            flush=True,
        )
    for x in (x for x in results if x.engine == "commit"):
        print(f"  Tercet is {x.median / ours:.2f}x as fast as {x.label}.")
    peers = [x for x in results if x.engine not in _OURS]
    if not peers:
        return None
    fastest = min(peers, key=lambda x: x.median)
    print(f"  Tercet is {fastest.median / ours:.2f}x as fast as the fastest peer, {fastest.label}.")
    return fastest.median / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=OWN_CORPUS, help="one sentence on each line")
    parser.add_argument("--skip", type=int, default=0, help="lines of the corpus to pass over")
    parser.add_argument("--rows", nargs="+", choices=[row.name for row in ROWS])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8", "int4"])
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--commit", help="also time this revision of Tercet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--chart", type=Path, help="also draw the ratios, as SVG or PNG")
    arguments = parser.parse_args()
    lines, threads = read_corpus(arguments.corpus, arguments.skip), default_threads()
    code = arguments.commit and checked_out(arguments.commit)
    machine = Machine.measure(threads)
    print(machine)
    figures: list[dict[str, Any]] = []
    drifted = []
    for row in (row for row in ROWS if row.name in (arguments.rows or [row.name])):
        inputs, expected = row.inputs(lines), None
        for precision in (x for x in row.precisions if x in arguments.precisions):
            entries = [
                x
                for x in contestants(row, precision, threads)
                if x[1].engine in ("tercet", *arguments.engines)
            ]
            if len(set(inputs)) < len(inputs):  # a short corpus repeats, which no peer gains from
                entries = [(x, replace(own, without=("prefix_cache",))) for x, own in entries]
            if code:
                entries.append((code.name, replace(entries[0][1], engine="commit", code=str(code))))
            results, expected = race(entries, row.work(lines), arguments.rounds, expected)
            ratio = show(f"{row.name}, {precision}, {threads} threads", results, len(inputs))
            least = least_seconds(machine, row, precision, inputs, expected)
            print(
                f"  The matmuls alone need {least:.2f} s, {least / results[0].median:.0%} of that."
            )
            figures.append(
                {
                    "row": row.name,
                    "precision": precision,
                    "ratio": ratio,
                    "least_seconds": least,
                    "results": [*map(asdict, results)],
                }
            )
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, indent=1), encoding="utf-8")
            if precision == "fp32":
                drifted += [
                    row.name for x in results if x.engine == "tercet" and x.identical < len(inputs)
                ]
    if arguments.chart:
        draw(figures, arguments.chart)
    if drifted:
        sys.exit(f"In fp32, Tercet's text differs from eager mode's on: {', '.join(drifted)}")


if __name__ == "__main__":
    main()
