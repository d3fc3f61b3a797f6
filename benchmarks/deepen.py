"""`deepen` beside the dense, uncached method: agreement, speed and memory. It needs 16 GB."""

import argparse
from time import perf_counter

import psutil
import transformers

import runtime
from benchmarks.processes import bundle
from benchmarks.rows import GPT2, OWN_CORPUS, SMOL, read_corpus
from tests.support.slow_ensembles import DenseDeepen, Member

_NEW_TOKENS = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, default=[SMOL, GPT2])
    parser.add_argument("--prompts", type=int, default=8)
    arguments = parser.parse_args()
    prompts = [
        " ".join(line.split()[:8]) for line in read_corpus(OWN_CORPUS)[::5][: arguments.prompts]
    ]
    members = [runtime.load(bundle(model), "cpu") for model in arguments.models]
    for member in members:
        member.generate(prompts[0], max_new_tokens=_NEW_TOKENS)
    before = psutil.Process().memory_info().rss
    with runtime.Ensemble(members, method="deepen") as ensemble:
        start = perf_counter()
        outputs = [
            ensemble.search(prompt, max_new_tokens=_NEW_TOKENS)[0].token_ids for prompt in prompts
        ]
        ours, extra = perf_counter() - start, psutil.Process().memory_info().rss - before
    del ensemble, members

    def eager(name: str) -> Member:
        kind = "Seq2SeqLM" if "t5" in name else "CausalLM"
        loader = getattr(transformers, f"AutoModelFor{kind}")
        model = loader.from_pretrained(name, dtype="float32", use_kernels=False)
        return Member(model, transformers.AutoTokenizer.from_pretrained(name))

    dense = DenseDeepen([eager(name) for name in arguments.models])
    steps = [
        (prompt, row[:at], row[at])
        for prompt, row in zip(prompts, outputs, strict=True)
        for at in range(len(row))
    ]
    start = perf_counter()
    theirs = [int(dense.logits(prompt, before_it).argmax()) for prompt, before_it, _ in steps]
    seconds = perf_counter() - start
    alone = [
        int(dense.members[0].logits(prompt, before_it).argmax()) for prompt, before_it, _ in steps
    ]
    same = sum(token == step[2] for token, step in zip(theirs, steps, strict=True))
    changed = sum(a != b for a, b in zip(theirs, alone, strict=True))
    print(
        f"The same token at {same} of {len(steps)} steps; "
        f"the dense method overrules its leader at {changed}."
    )
    print(
        f"{1000 * ours / len(steps):.0f} ms a token, {seconds / ours:.0f}x as fast; "
        f"{extra / 1e6:.0f} MB beyond its members."
    )


if __name__ == "__main__":
    main()
