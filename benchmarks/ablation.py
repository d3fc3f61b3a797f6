"""What each optimisation gains: the time without it, over the time with all of them."""

import argparse
import statistics
from dataclasses import fields
from pathlib import Path

from benchmarks.engines.engine import Setup
from benchmarks.processes import Worker
from benchmarks.rows import OWN_CORPUS, ROWS, Row, Work, read_corpus
from runtime.backends.resources import default_threads
from runtime.core.optimizations import Optimizations

SWITCHES = [field.name for field in fields(Optimizations)]


def switches_for(row: Row, precision: str) -> list[str]:
    """Those that can change anything on this row."""
    if row.kind == "chat":
        return ["prefix_cache"]
    if row.per_call > 1:
        return ["shortlist", "replicas"]
    has_beams = "beams" in row.name or "summaries" in row.name
    speculation = {
        "fp32": ["draft_model", "prompt_lookup", "adaptive_draft_length"],
        "int4": ["prompt_lookup"],
    }
    return speculation.get(precision, []) + ["shortlist", "int4_head"] * (not has_beams)


def gains(row: Row, precision: str, switches: list[str], work: Work, rounds: int) -> list[float]:
    setups = [
        Setup("tercet", row.model, precision, "", default_threads(), without=off)
        for off in [(), *((name,) for name in switches)]
    ]
    workers = [Worker(setup) for setup in setups]
    times = [[worker.run(work)[0] for worker in workers] for _ in range(rounds + 1)][1:]
    for worker in workers:
        worker.close()
    # Ratios within a round, since the machine's speed drifts from one round to the next.
    ratios = zip(*([off / on for off in rest] for on, *rest in times), strict=True)
    return [statistics.median(own) for own in ratios]


def main() -> None:
    names = [row.name for row in ROWS if row.options.get("max_new_tokens") != 1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=OWN_CORPUS, help="one sentence on each line")
    parser.add_argument("--skip", type=int, default=0, help="lines of the corpus to pass over")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--switches", nargs="+", choices=SWITCHES, default=SWITCHES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lines = read_corpus(arguments.corpus, arguments.skip)
    for row in (row for row in ROWS if row.name in arguments.rows):
        for precision in row.precisions:
            if switches := [x for x in switches_for(row, precision) if x in arguments.switches]:
                found = gains(row, precision, switches, row.work(lines), arguments.rounds)
                figures = (
                    f"{name} {gain:.2f}x" for name, gain in zip(switches, found, strict=True)
                )
                print(f"{row.name}, {precision}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
