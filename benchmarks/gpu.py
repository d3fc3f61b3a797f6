"""`make gpu-check`: the GPU tests, parity and timings, in one report.

All that is not timed runs side by side. A part that fails is reported, and the rest goes on.
"""

import argparse
import operator
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.engines.engine import Setup
from benchmarks.gpu_report import Report
from benchmarks.processes import MODELS, Worker, converted, eager_outputs, is_installed, python_for
from benchmarks.random_models import save_random
from benchmarks.rows import (
    LLAMA,
    OWN_CORPUS,
    RANDOM,
    SMOL,
    T5_SMALL,
    TRANSLATE,
    Work,
    exactly,
    read_corpus,
)
from convert.parity.quality import GATES

_MODELS = {"t5-small": T5_SMALL, "SmolLM2-135M-Instruct": SMOL, "llama-1b": LLAMA}
# Calibrating a billion parameters would take longer than the rest of the check.
_PRECISIONS = {
    "t5-small": ("fp16", "fp32", "int8"),
    "SmolLM2-135M-Instruct": ("fp16", "fp32", "int8", "int4"),
    "llama-1b": ("fp16",),
}
_PACKAGES = ("onnxruntime-gpu", "torch", "transformers")
_THREADS = 2
_ROUNDS = 3


class Entry(NamedTuple):
    label: str
    setup: Setup
    worker: Worker


def works() -> dict[str, Work]:
    """The same work, whatever the weights."""
    texts = [TRANSLATE.format(line) for line in read_corpus(OWN_CORPUS)]
    return {
        "8 inputs, one at a time": Work([[text] for text in texts[:8]], exactly(40)),
        "32 inputs in a batch": Work([texts[:32]], exactly(40)),
    }


def setups(name: str, model: str, with_ctranslate2: bool) -> dict[str, Setup]:
    def setup(engine: str, precision: str, **settings: object) -> Setup:
        return Setup(engine, model, precision, "", _THREADS, "cuda", settings)

    found = {f"tercet {x}": setup("tercet", x) for x in _PRECISIONS[name]}
    if name == "t5-small":
        found["tercet fp16, TorchScript"] = setup("tercet", "fp16", format="torchscript")
    found["eager fp16"] = setup("eager", "fp16")
    found["torch.compile fp16"] = setup("eager", "fp16", compile=True)
    if with_ctranslate2:
        found["ctranslate2 fp16"] = setup("ctranslate2", "fp16")
    return found


def parity_command(setup: Setup) -> list[str]:
    """A random model is converted with no limits, so the one that suits it is named here."""
    command = [sys.executable, "-c", "from convert.cli import main; main()", "parity", setup.folder]
    limit = [f"--max-kl={gate.max_kl}" for name, gate in GATES.items() if name == setup.precision]
    return [*command, "--device", setup.device, *limit]


def prepare(report: Report, label: str, setup: Setup) -> Entry | None:
    """Convert, check parity on the GPU, load, and capture or compile."""
    title = f"{Path(setup.model).name}, {label}"
    with report.part(title):
        setup = converted(setup)
        if setup.engine == "tercet":
            report.run(f"Parity of {title}", parity_command(setup))
        worker = Worker(setup)
        for work in [*works().values()] * 2:  # torch.compile captures only on a later run
            worker.run(work)
        return Entry(label, setup, worker)
    return None


def prepare_model(
    report: Report, name: str, is_random: bool, with_ctranslate2: bool
) -> list[Entry]:
    with report.part(name):
        model = _MODELS[name]
        if is_random or model.startswith(RANDOM):
            model = str(save_random(name, MODELS / "offline" / f"{RANDOM}{name}"))
        wanted = setups(name, model, with_ctranslate2)
        with ThreadPoolExecutor(len(wanted) + 1) as pool:
            entries = pool.map(lambda item: prepare(report, *item), wanted.items())
            for work in works().values():
                eager_outputs(wanted["eager fp16"], work)
            return [entry for entry in entries if entry]
    return []


def timings(entries: Sequence[Entry], work: Work) -> str:
    rounds = [[entry.worker.run(work) for entry in entries] for _ in range(_ROUNDS)]
    times = [[seconds for seconds, _ in runs] for runs in zip(*rounds, strict=True)]
    peers = [median(x) for x, y in zip(times, entries, strict=True) if y.setup.engine != "tercet"]
    expected = eager_outputs(entries[0].setup, work)
    lines = [f"  {'':<26}   median  spread  fastest peer ÷ this  as eager fp32"]
    for entry, seconds, (_, outputs) in zip(entries, times, rounds[-1], strict=True):
        middle, same = median(seconds), sum(map(operator.eq, outputs, expected))
        spread = (max(seconds) - min(seconds)) / middle
        lines.append(
            f"  {entry.label:<26}{middle * 1e3:>6.0f} ms {spread:>7.0%}"
            f"{min(peers) / middle:>20.2f}x  {same} of {len(expected)}"
        )
    return "\n".join(lines)


def check(report: Report, names: Sequence[str], prepare: Callable[[str], list[Entry]]) -> None:
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings"]
    with ThreadPoolExecutor(len(names) + 1) as pool:
        pool.submit(
            report.run, "Tests", [*pytest, "-m", "gpu", "-n", "auto", "--maxprocesses", "6"]
        )
        prepared = dict(zip(names, pool.map(prepare, names), strict=True))
    for name, entries in prepared.items():
        for title, work in works().items():
            with report.part(f"{name}, {title}"):
                report.add(f"{name}, {title}, 40 new tokens each", timings(entries, work))
        for entry in entries:
            with report.part(f"Closing {name}, {entry.label}"):
                entry.worker.close()
    report.run("Tests that fill the GPU's memory", [*pytest, "-m", "whole_gpu"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(_MODELS), default=list(_MODELS))
    parser.add_argument("--random", action="store_true", help="random weights, with no download")
    parser.add_argument("--no-ctranslate2", action="store_true", help="leave that peer out")
    parser.add_argument("--report", type=Path, default=MODELS / "gpu-report.txt")
    arguments = parser.parse_args()
    can_have_it = is_installed("ctranslate2") or not arguments.random
    with_ctranslate2 = can_have_it and not arguments.no_ctranslate2
    # Many processes share the cores, and torch's idle threads would spin on them all.
    os.environ |= {"OMP_NUM_THREADS": str(_THREADS), "OMP_WAIT_POLICY": "PASSIVE"}
    report = Report(arguments.report)
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"]
    if not report.run("GPU", query):
        sys.exit("There is no GPU to check.")
    report.add("Software", ", ".join(f"{x} {metadata.version(x)}" for x in _PACKAGES))
    if with_ctranslate2:
        with report.part("Installing CTranslate2"):
            python_for("ctranslate2")
    check(
        report,
        arguments.models,
        lambda name: prepare_model(report, name, arguments.random, with_ctranslate2),
    )
    sys.exit(report.finish())


if __name__ == "__main__":
    main()
