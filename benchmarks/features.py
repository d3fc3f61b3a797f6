"""The cost of everything else that users call, each beside its own baseline."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import psutil

import runtime
from benchmarks.processes import MODELS, bundle, measured
from benchmarks.rows import (
    FLAN_T5_BASE,
    GPT2,
    OWN_CORPUS,
    SMOL,
    T5_SMALL,
    TRANSLATE,
    exactly,
    read_corpus,
)
from runtime.bundle.folder import Bundle
from runtime.core.optimizations import Optimizations
from runtime.loading import load_unverified

Lines = list[str]

_JOB_LINES = 1100  # two blocks and a part
_PROCESSORS: dict[str, dict[str, Any]] = {
    "top-k sampling": {"do_sample": True},
    "top-p sampling over all tokens": {"do_sample": True, "top_k": 0, "top_p": 0.9},
    "plain sampling over all tokens": {"do_sample": True, "top_k": 0},
    "penalty and n-gram blocking": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3},
    "stop strings": {"stop_strings": ["never said"]},
}
_BEAM_PROCESSORS = {
    "no_repeat_ngram_size": 3,
    "repetition_penalty": 1.3,
    "renormalize_logits": True,
}


def loaded(model: str, precision: str = "fp32", speculates: bool = False) -> runtime.Model:
    """With no prefix cache, since these calls repeat their inputs."""
    switches = Optimizations(draft_model=speculates, prompt_lookup=speculates, prefix_cache=False)
    return load_unverified(Bundle.open(bundle(model, precision)), "cpu", optimizations=switches)


def medians(calls: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Seconds for each call, taken in turn, after one round that warms them up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = perf_counter()
            call()
            times[name].append(perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def processors(lines: Lines) -> None:
    from benchmarks.random_models import save_random

    large = str(save_random("mt5-small", MODELS / "random/random-mt5-small"))
    for name, source, steps in (("t5-small", T5_SMALL, 48), ("250,000 tokens", large, 12)):
        model, text = loaded(source), TRANSLATE.format(lines[0])
        run = partial(model.generate, text, **exactly(steps))
        calls: dict[str, Callable[[], object]] = {
            "greedy": partial(model.search, text, **exactly(steps)),
            "greedy, text only": run,
            "4 beams": partial(run, num_beams=4),
        }
        calls |= {label: partial(run, **options) for label, options in _PROCESSORS.items()}
        calls["streaming"] = partial(lambda m, n: list(m.stream(text, **exactly(n))), model, steps)  # noqa: B023
        calls["4 beams with three processors"] = partial(run, num_beams=4, **_BEAM_PROCESSORS)
        times = medians(calls)
        for label, seconds in times.items():
            base = times["4 beams" if "beams" in label else "greedy"]
            print(f"{name}, {label}: {1000 * seconds / steps:.1f} ms a step, {seconds / base:.2f}x")


def growth(lines: Lines) -> None:
    model, text = loaded(T5_SMALL), TRANSLATE.format(lines[0])
    for beams in (1, 8):
        runs = {
            str(n): partial(model.generate, text, num_beams=beams, **exactly(n)) for n in (64, 512)
        }
        times = medians(dict(runs), rounds=1)
        print(
            f"{beams} beams, ms a step:",
            *(f"{1000 * t / int(n):.1f} over {n};" for n, t in times.items()),
        )
    long = " ".join(islice(cycle(lines), 200))
    sizes = {
        str(n): partial(model.generate, long, truncate=True, max_input_tokens=n, max_new_tokens=1)
        for n in (100, 1000)
    }
    print(
        "encoding, ms a token:",
        *(f"{1000 * t / int(n):.2f} of {n};" for n, t in medians(dict(sizes)).items()),
    )
    seconds = medians({"": partial(model.score, lines[:32], lines[:32])})[""]
    tokens = sum(map(len, model.score(lines[:32], lines[:32])))
    print(f"scoring: {1000 * seconds / tokens:.2f} ms a target token")


def long_input(lines: Lines) -> None:
    model, text = loaded(T5_SMALL), " ".join(islice(cycle(lines), 400))
    encode = partial(model.generate, text, truncate=True, max_input_tokens=4000, max_new_tokens=1)
    print(f"a source of 4,000 tokens: {medians({'': encode}, rounds=1)['']:.1f} s")
    stream, stamps = model.stream(TRANSLATE.format(lines[0]), **exactly(4000)), []
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(encode)
        for _ in stream:
            stamps.append(perf_counter())
            if call.done():
                break
    longest = max(after - before for before, after in pairwise(stamps))
    print(f"a stream beside it waits at most {1000 * longest:.0f} ms between pieces")


def quantized(lines: Lines) -> None:
    texts = [TRANSLATE.format(line) for line in lines[:4]]

    def one_at_a_time(model: runtime.Model) -> list[str]:
        return [model.generate(text, **exactly(32)) for text in texts]

    models = {
        precision: loaded(FLAN_T5_BASE, precision) for precision in ("fp32", "fp16", "int8", "int4")
    }
    times = medians(
        {precision: partial(one_at_a_time, model) for precision, model in models.items()}
    )
    print(
        "flan-t5-base against fp32, with no speculation:",
        *(f"{name} {times['fp32'] / t:.2f}x;" for name, t in times.items()),
    )
    many = [TRANSLATE.format(line) for line in islice(cycle(lines), 16)]
    times = medians(
        {name: partial(models[name].generate, many, **exactly(16)) for name in ("int8", "int4")}, 1
    )
    print(f"flan-t5-base, 16 in one call: int8 is {times['int4'] / times['int8']:.1f}x int4")


def ensembles(lines: Lines) -> None:
    from runtime.ensemble.backend import EnsembleBatch

    steps, step = [0], EnsembleBatch.step

    def counted(batch: EnsembleBatch, asks: Any) -> Any:
        steps[0] += 1
        return step(batch, asks)

    cast(Any, EnsembleBatch).step = counted  # one step of union can add several tokens
    for method, sources in (
        ("mean", (T5_SMALL, T5_SMALL)),
        ("mean", (T5_SMALL, FLAN_T5_BASE)),
        ("union", (SMOL, GPT2)),
    ):
        members = [loaded(source) for source in sources]
        models = {
            "first": members[0],
            "second": members[1],
            "both": runtime.Ensemble(members, method=method),
        }
        steps[0] = 0
        times = medians(
            {name: partial(x.search, lines[0], **exactly(40)) for name, x in models.items()}
        )
        ratio = times["both"] / (steps[0] / 4) / ((times["first"] + times["second"]) / 40)
        print(f"{method} of {' and '.join(sources)}: a step costs {ratio:.2f}x its members' own")


def threads(lines: Lines) -> None:
    def call(model: runtime.Model, index: int) -> object:
        text, most = TRANSLATE.format(lines[index % len(lines)]), 24
        if index % 8 == 0:
            return model.generate(text, num_beams=2, max_new_tokens=most)
        if index % 8 == 1:
            return "".join(model.stream(text, max_new_tokens=most))
        return model.generate(text, do_sample=index % 8 == 2, seed=index, max_new_tokens=most)

    plain, shared, calls = loaded(T5_SMALL), loaded(T5_SMALL, speculates=True), range(96)
    with ThreadPoolExecutor(16) as pool:
        times = medians(
            {
                "alone": lambda: [call(plain, index) for index in calls],
                "together": lambda: list(pool.map(partial(call, shared), calls)),
            },
            rounds=1,
        )
    print(f"16 threads: {times['alone'] / times['together']:.2f}x the throughput of one")


def memory(lines: Lines) -> None:
    model, rng = runtime.load(bundle(T5_SMALL), "cpu"), random.Random(0)
    words = " ".join(lines).split()

    def call(seed: int) -> None:
        own = random.Random(seed)
        text = " ".join(own.sample(words, own.randint(1, 16)))
        model.generate(text, num_beams=own.choice([1, 1, 2]), max_new_tokens=own.randint(1, 4))

    sizes = []
    with ThreadPoolExecutor(16) as pool:
        for _ in range(4):
            list(pool.map(call, [rng.getrandbits(32) for _ in range(500)]))
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(
        "MB after each 500 calls of random shapes from 16 threads:",
        *(f"{size:.0f}" for size in sizes),
    )


def jobs(lines: Lines) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for count in (2000, 20_000):
            source = Path(folder) / f"{count}.txt"
            short = (" ".join(line.split()[:2]) for line in islice(cycle(lines), count))
            source.write_text("\n".join(short), encoding="utf-8")
            command = [
                sys.executable,
                "-m",
                "runtime",
                "generate",
                bundle(T5_SMALL),
                "--input",
                str(source),
            ]
            _, peak = measured([*command, "--output", f"{source}.out", "--max-new-tokens", "1"])
            print(f"a job of {count:,} short lines peaks at {peak:.0f} MB")


def command_line(lines: Lines) -> None:
    """Each in a fresh process, so that all three pay for loading."""
    folder, flags = bundle(T5_SMALL, "int8"), ["--max-new-tokens", "128", "--template", TRANSLATE]
    script = (
        "import runtime, sys; lines = open(sys.argv[2], encoding='utf-8').read().splitlines(); "
        f"runtime.load(sys.argv[1]).generate(lines, max_new_tokens=128, template={TRANSLATE!r})"
    )
    with tempfile.TemporaryDirectory() as temporary:
        source = Path(temporary, "lines.txt")
        source.write_text("\n".join(islice(cycle(lines), _JOB_LINES)), encoding="utf-8")
        job = [sys.executable, "-m", "runtime", "generate", folder, *flags]
        run = partial(subprocess.run, check=True, capture_output=True)
        times = medians(
            {
                "one call": partial(run, [sys.executable, "-c", script, folder, source]),
                "--input": partial(run, [*job, "--input", source]),
                "a pipe, which is not read ahead": partial(run, job, input=source.read_bytes()),
            },
            rounds=1,
        )
    for name, seconds in times.items():
        print(
            f"{_JOB_LINES} sentences by {name}: {seconds:.1f} s, {seconds / times['one call']:.2f}x"
        )


def ensembles_in_bulk(lines: Lines) -> None:
    texts = [TRANSLATE.format(line) for line in islice(cycle(lines), 64)]
    first, second = (loaded(T5_SMALL, "int8") for _ in range(2))
    models = {"member": first, "both": runtime.Ensemble([first, second], method="mean")}
    times = medians({name: partial(x.search, texts, **exactly(24)) for name, x in models.items()})
    print(
        f"mean of two, 64 sentences: {times['both'] / times['member'] / 2:.2f}x its members' time"
    )


def start(lines: Lines) -> None:
    script = "import runtime, sys; runtime.generate(*sys.argv[1:])"
    command = [
        sys.executable,
        "-c",
        script,
        bundle(T5_SMALL),
        TRANSLATE.format("The house is wonderful."),
    ]
    subprocess.run(command, check=True)  # to warm the file cache
    seconds, peaks = zip(*(measured(command) for _ in range(5)), strict=True)
    print(f"a first sentence in {statistics.median(seconds):.2f} s, {max(peaks):.0f} MB")


def main() -> None:
    parts = {
        part.__name__: part
        for part in (
            start,
            memory,
            processors,
            growth,
            long_input,
            quantized,
            ensembles,
            ensembles_in_bulk,
            threads,
            jobs,
            command_line,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=OWN_CORPUS, help="one sentence on each line")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](read_corpus(arguments.corpus))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
