"""How closely each precision follows eager fp32: identical outputs, chrF and perplexity."""

import argparse
import math
from pathlib import Path

import sacrebleu

import runtime
from benchmarks.engines.engine import Setup
from benchmarks.processes import MODELS, Worker, bundle, eager_outputs
from benchmarks.rows import FLAN_T5_BASE, OWN_CORPUS, SMOL, T5_SMALL, TRANSLATE, Work, read_corpus
from convert.checkpoint.opening import open_checkpoint
from runtime.backends.resources import default_threads

_OPTIONS = {"max_new_tokens": 200}
_LINES_PER_PASSAGE = 10


def outputs_of(engine: str, model: str, precision: str, calls: list[list[str]]) -> list[str]:
    worker = Worker(Setup(engine, model, precision, "", default_threads()))
    outputs = worker.run(Work(calls, _OPTIONS))[1]
    worker.close()
    return list(map(str, outputs))


def translations(model: str, lines: list[str]) -> None:
    inputs = [TRANSLATE.format(line) for line in lines]
    alone = Work([[text] for text in inputs], _OPTIONS)
    expected = eager_outputs(Setup("eager", model, "fp32", "", default_threads()), alone)
    whole = weight_megabytes(model)
    print(f"\n{model}, {len(inputs)} sentences, against eager fp32 ({whole:.0f} MB)")
    entries = [("tercet", precision) for precision in ("fp32", "fp16", "int8", "int4")]
    for engine, precision in [*entries, ("ctranslate2", "int8")]:
        found = outputs_of(engine, model, precision, [inputs])
        same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
        chrf = sacrebleu.corpus_chrf(found, [expected]).score
        size = (
            f", {megabytes(bundle(model, precision)) / whole:.2f} of the size"
            if engine == "tercet"
            else ""
        )
        print(f"  {engine} {precision}: {same} identical, chrF {chrf:.1f}{size}", flush=True)


def perplexities(model: str, lines: list[str]) -> None:
    passages = [
        " ".join(lines[at : at + _LINES_PER_PASSAGE])
        for at in range(0, len(lines), _LINES_PER_PASSAGE)
    ]
    print(f"\n{model}, perplexity on {len(passages)} passages")
    for precision in ("fp32", "fp16", "int8", "int4"):
        with runtime.load(bundle(model, precision), "cpu") as loaded:
            scores = [x for row in loaded.score(["\n"] * len(passages), passages) for x in row]
        print(f"  tercet {precision}: {math.exp(-sum(scores) / len(scores)):.2f}", flush=True)


def weight_megabytes(model: str) -> float:
    return sum(path.stat().st_size for path in open_checkpoint(model).files) / 1e6


def megabytes(folder: str | Path) -> float:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=OWN_CORPUS, help="one sentence on each line")
    parser.add_argument("--models", nargs="+", default=[T5_SMALL, FLAN_T5_BASE, SMOL])
    arguments = parser.parse_args()
    MODELS.mkdir(parents=True, exist_ok=True)
    for model in arguments.models:
        (translations if "t5" in model else perplexities)(
            model, read_corpus(arguments.corpus)[:200]
        )


if __name__ == "__main__":
    main()
