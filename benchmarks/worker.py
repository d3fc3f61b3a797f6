"""One engine in a process of its own, answering one JSON line with another."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter

from benchmarks.engines import engine_class
from benchmarks.engines.engine import Engine, Setup
from benchmarks.rows import Output, Work


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engines print
    setup = Setup(**json.loads(sys.argv[1]))
    with closing(engine_class(setup.engine)(setup)) as engine:
        for line in sys.stdin:
            work = Work(*json.loads(line))
            engine.forget()
            start = perf_counter()
            outputs = run(engine, work)
            print(json.dumps([perf_counter() - start, outputs]), file=answers, flush=True)


def run(engine: Engine, work: Work) -> list[Output]:
    if work.kind == "chat":
        return _chat(engine, work)
    if work.kind == "scoring":  # each text's target is the next text
        return [x for texts in work.calls for x in engine.score(texts, texts[1:] + texts[:1])]
    if work.kind == "speech":
        return [text for paths in work.calls for text in engine.transcribe(paths, work.options)]
    with ThreadPoolExecutor(work.clients) as pool:
        each = pool.map if work.clients > 1 else map
        calls = each(engine.generate, work.calls, [work.options] * len(work.calls))
        return [text for texts in calls for text in texts]


def _chat(engine: Engine, work: Work) -> list[Output]:
    history, answers = "", list[Output]()
    for (turn,) in work.calls:
        (answer,) = engine.generate([history + turn], work.options)
        answers.append(answer)
        history += turn + answer
    return answers


if __name__ == "__main__":
    main()
