"""What each optimisation gains: the time without it, over the time with all of them."""

import argparse
import statistics
from dataclasses import fields, replace
from pathlib import Path

from benchmarks.engines.engine import Setup
from benchmarks.processes import Worker
from benchmarks.rows import BART, OWN_CORPUS, ROWS, Row, Work, read_corpus
from runtime.backends.resources import default_threads
from runtime.core.optimizations import Optimizations

_INT8_CACHE = "int8_kv_cache"  # which is chosen in the conversion
SWITCHES = [*(field.name for field in fields(Optimizations)), _INT8_CACHE]


def switches_for(row: Row, precision: str) -> list[str]:
    """Those that can change anything on this row."""
    is_exact, is_bulk = precision == "fp32", row.per_call >= 64
    is_lone = row.per_call == row.clients == 1
    is_greedy = row.kind != "scoring" and row.options.get("num_beams", 1) == 1 and row.model != BART
    applies = {
        "draft_model": is_lone and is_exact,
        "prompt_lookup": is_lone and (is_exact or is_greedy),
        "adaptive_draft_length": is_lone and is_exact,
        "shortlist": is_greedy,
        "int4_head": is_lone and is_greedy,
        "replicas": is_bulk,
        "prefix_cache": row.kind == "chat",
        _INT8_CACHE: not is_exact,
    }
    return [name for name in SWITCHES if applies.get(name)]


def without(setup: Setup, switch: str) -> Setup:
    if switch == _INT8_CACHE:
        return replace(setup, settings={"kv-cache": "fp32"})
    return replace(setup, without=(switch,))


def gains(row: Row, precision: str, switches: list[str], work: Work, rounds: int) -> list[float]:
    with_all = Setup("tercet", row.model, precision, "", default_threads())
    setups = [with_all, *(without(with_all, switch) for switch in switches)]
    workers = [Worker(setup) for setup in setups]
    for worker in workers:
        worker.run(work.warm_up())
    times = [[worker.run(work)[0] for worker in workers] for _ in range(rounds)]
    for worker in workers:
        worker.close()
    # Ratios within a round, since the machine's speed drifts from one round to the next.
    ratios = zip(*([off / on for off in rest] for on, *rest in times), strict=True)
    return [statistics.median(own) for own in ratios]


def main() -> None:
    names = [row.name for row in ROWS if not row.has_random_weights]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=OWN_CORPUS, help="one sentence on each line")
    parser.add_argument("--skip", type=int, default=0, help="lines of the corpus to pass over")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8", "int4"])
    parser.add_argument("--switches", nargs="+", choices=SWITCHES, default=SWITCHES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lines = read_corpus(arguments.corpus, arguments.skip)
    for row in (row for row in ROWS if row.name in arguments.rows):
        for precision in (x for x in row.precisions if x in arguments.precisions):
            if switches := [x for x in switches_for(row, precision) if x in arguments.switches]:
                found = gains(row, precision, switches, row.work(lines), arguments.rounds)
                figures = (
                    f"{name} {gain:.2f}x" for name, gain in zip(switches, found, strict=True)
                )
                print(f"{row.name}, {precision}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
