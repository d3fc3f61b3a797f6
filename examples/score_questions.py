"""Exact match of single models, and of their ensembles, on questions with short answers.

python examples/score_questions.py questions.jsonl models/a-onnx models/b-onnx

Each line is like {"question": "...", "answer": ["...", "..."]}. The first few are the examples in
the prompt, and are not scored.
"""

import argparse
import json
import re
from pathlib import Path

import runtime


def normalise(answer: str) -> list[str]:
    """Without case, punctuation or articles, as is usual for open-domain questions."""
    words = re.sub(r"[^\w\s]", "", answer.lower()).split()
    return [word for word in words if word not in ("a", "an", "the")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", default=["auto"])
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--limit", type=int, help="score only this many questions")
    arguments = parser.parse_args()

    with arguments.questions.open(encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    for row in rows:
        row["answer"] = [row["answer"]] if isinstance(row["answer"], str) else row["answer"]
    shots, scored = rows[: arguments.shots], rows[arguments.shots :][: arguments.limit]
    examples = "".join(
        f"Question: {row['question']}?\nAnswer: {row['answer'][0]}\n\n" for row in shots
    )
    prompts = [f"{examples}Question: {row['question']}?\nAnswer:" for row in scored]

    def report(name: str, model: runtime.Model) -> None:
        outputs = model.generate(
            prompts,
            max_new_tokens=16,
            stop_strings=["\n", "Question:"],
            num_beams=1,
            do_sample=False,
        )
        answers = [re.split(r"\n|Question:", output)[0] for output in outputs]
        right = sum(
            normalise(answer) in map(normalise, row["answer"])
            for answer, row in zip(answers, scored, strict=True)
        )
        print(f"{name:<40} {right / len(scored):6.1%}  ({right} of {len(scored)})", flush=True)

    models = [runtime.load(path) for path in arguments.bundles]
    for path, model in zip(arguments.bundles, models, strict=True):
        report(path.name, model)
    for method in arguments.methods if len(models) > 1 else ():
        with runtime.Ensemble(models, method=method) as ensemble:
            report(f"ensemble, {ensemble.method}", ensemble)


if __name__ == "__main__":
    main()
