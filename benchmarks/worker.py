"""One engine in a process of its own, answering one JSON line with another."""

import json
import os
import sys
from time import perf_counter

from benchmarks.engines import ENGINES, Generate, Setup, Tercet
from benchmarks.rows import Work


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engines print
    setup = Setup(**json.loads(sys.argv[1]))
    engine = ENGINES[setup.engine](setup)
    for line in sys.stdin:
        work = Work(*json.loads(line))
        if isinstance(engine, Tercet):
            engine.forget()
        start = perf_counter()
        outputs = _run(engine, work)
        print(json.dumps([perf_counter() - start, outputs]), file=answers, flush=True)


def _run(generate: Generate, work: Work) -> list[str]:
    if not work.chat:
        return [text for texts in work.calls for text in generate(texts, work.options)]
    history, answers = "", []
    for (turn,) in work.calls:
        answers += generate([history + turn], work.options)
        history += turn + answers[-1]
    return answers


if __name__ == "__main__":
    main()
