"""Parity and speed on a GPU, one input at a time: the second half of `make gpu-check`."""

import argparse
import subprocess
import sys
from pathlib import Path

import runtime
from benchmarks.compare import race, show
from benchmarks.engines.engine import Setup
from benchmarks.processes import MODELS, bundle
from benchmarks.random_models import save_random
from benchmarks.rows import FLAN_T5_BASE, OWN_CORPUS, SMOL, T5_SMALL, TRANSLATE, Work, read_corpus
from runtime.core.errors import CudaUnavailableError

_FORMATS = {"tercet": {}, "tercet TorchScript": {"format": "torchscript"}}
_OPTIONS = {"max_new_tokens": 40, "min_new_tokens": 40}  # the same work, whatever the weights


def check(model: str, with_ctranslate2: bool) -> bool:
    entries, passed = [], True
    for label, settings in _FORMATS.items():
        for precision in ("fp32", "fp16"):
            folder = bundle(model, precision, **settings)
            try:
                runtime.load(folder, "cuda").close()
            except CudaUnavailableError as error:
                print(f"{label} is skipped: {error}")
                break
            parity = [sys.executable, "-c", "from convert.cli import main; main()", "parity"]
            passed &= not subprocess.run([*parity, folder, "--device", "cuda"]).returncode
            entries.append(
                (
                    f"{label} {precision}",
                    Setup("tercet", model, precision, "", 1, "cuda", dict(settings)),
                )
            )
    if not entries:
        return False
    for peer in ["eager"] + ["ctranslate2"] * with_ctranslate2:
        entries.append((peer, Setup(peer, model, "fp16", "", 1, "cuda")))
    calls = [[TRANSLATE.format(line)] for line in read_corpus(OWN_CORPUS)[:8]]
    results, _ = race(entries, Work(calls, _OPTIONS), rounds=3, expected=None)
    show(
        f"{Path(model).name} on CUDA, 8 inputs of 40 new tokens; peers in fp16", results, len(calls)
    )
    return passed


def main() -> None:
    names = {Path(model).name: model for model in (T5_SMALL, FLAN_T5_BASE, SMOL)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(names), default=list(names))
    parser.add_argument("--random", action="store_true", help="random weights, with no download")
    parser.add_argument("--no-ctranslate2", action="store_true", help="do not install that peer")
    arguments = parser.parse_args()
    models = [
        str(save_random(name, MODELS / "random" / f"random-{name}"))
        if arguments.random
        else names[name]
        for name in arguments.models
    ]
    outcomes = [check(model, not arguments.no_ctranslate2) for model in models]
    sys.exit(0 if all(outcomes) else "The GPU check did not pass.")


if __name__ == "__main__":
    main()
