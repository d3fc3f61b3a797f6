"""One engine in a process of its own, answering one JSON line with another."""

import json
import os
import sys
from time import perf_counter

from benchmarks.engines import ENGINES, Setup


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engines print
    setup = Setup(**json.loads(sys.argv[1]))
    generate = ENGINES[setup.engine](setup)
    for line in sys.stdin:
        calls, options = json.loads(line)
        start = perf_counter()
        outputs = [text for texts in calls for text in generate(texts, options)]
        print(json.dumps([perf_counter() - start, outputs]), file=answers, flush=True)


if __name__ == "__main__":
    main()
