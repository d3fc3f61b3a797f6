"""A tiny model beside its bundle."""

import random
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

import runtime
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager


@dataclass
class Subject:
    eager: object
    tokenizer: object
    source: Path
    bundle: Path
    report: object

    @classmethod
    def converted(cls, model, tokenizer, source, /, save=True, **settings):
        if save:
            model.save_pretrained(source)
        folder = Path(tempfile.mkdtemp(dir=source.parent)) / "bundle"
        return cls(model, tokenizer, source, *convert("auto", source, folder, Settings(**settings)))

    @cached_property
    def model(self):
        return runtime.load(self.bundle, device="cpu", threads=1)

    def ids(self, length, seed=0):
        """Random ordinary tokens."""
        rng = random.Random(f"{seed} {length}")
        return [rng.randrange(4, min(self.eager.config.vocab_size, 150)) for _ in range(length)]

    def assert_matches(self, inputs, model=None, **options):
        """Together, the inputs get the tokens and scores that eager mode gives each alone."""
        found = (model or self.model).search(inputs, **options)
        # `generate` takes this route, on which greedy decoding uses the shortlist.
        unscored = (model or self.model).search(inputs, scored=False, **options)
        for ids, hypotheses, quick in zip(inputs, found, unscored, strict=True):
            assert [h.token_ids for h in quick] == [h.token_ids for h in hypotheses]
            expected, _ = eager.generate(self.eager, ids, **options)
            expected = [(row, score) for row, score in expected if score is None or score > -1e8]
            assert [h.token_ids for h in hypotheses] == [row for row, _ in expected]
            for hypothesis, (row, score) in zip(hypotheses, expected, strict=True):
                if score is None:
                    start = options.get("decoder_start_token_id")
                    score = sum(eager.log_probs(self.eager, ids, row, start))
                assert hypothesis.score == pytest.approx(score, rel=2e-4, abs=2e-4)
        return found
