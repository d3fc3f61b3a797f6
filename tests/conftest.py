import gc
import random
from functools import cache

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from convert.pipeline import convert
from convert.quantize import choose
from convert.settings import Settings
from runtime.speculative.adaptive_length import AdaptiveLength
from tests.support import models, speech
from tests.support.hub import OfflineHub
from tests.support.subject import Subject

# So that tiny models get the draft model and the shortlist, as every real one does.
choose.LARGE_HEAD = 0

gc.freeze()  # or the collection in each parity check walks all of torch's objects
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _builder(kind):
    return speech.build if kind in speech.KINDS else models.build


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind, **settings): a converted tiny model, shared by the tests that only read it."""

    @cache
    def checkpoint(kind, seed):
        folder = tmp_path_factory.mktemp("tiny") / kind
        model, tokenizer = _builder(kind)(kind, folder, seed=seed)
        model.save_pretrained(folder)
        return model, tokenizer, folder

    @cache
    def make(kind, seed=0, **chosen):
        return Subject.converted(*checkpoint(kind, seed), save=False, **chosen)

    return make


@pytest.fixture
def speculating(monkeypatch):
    """Propose tokens at random depths. On a tiny model, timings would soon turn that off."""
    rng = random.Random(0)
    monkeypatch.setattr(AdaptiveLength, "draft_steps", lambda _: rng.choice([0, 1, 4, 9]))
    monkeypatch.setattr(
        AdaptiveLength, "lookup_steps", lambda *most: min(rng.choice([0, 3]), most[-1])
    )
    monkeypatch.setattr(AdaptiveLength, "record", lambda *_: None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return OfflineHub(tmp_path / "hub", monkeypatch)


@pytest.fixture
def build(tmp_path):
    """build(kind, **config): a model, its tokenizer and its folder, for a test to alter."""

    def make(kind, **changes):
        folder = tmp_path / kind
        return *_builder(kind)(kind, folder, **changes), folder

    return make


@pytest.fixture(scope="session")
def t5_small(tmp_path_factory):
    """t5_small(**settings): the real model's bundle."""

    @cache
    def make(**chosen):
        folder = tmp_path_factory.mktemp("t5-small") / "bundle"
        return convert("t5", "google-t5/t5-small", folder, Settings(**chosen))[0]

    return make
