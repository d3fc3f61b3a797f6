from functools import cache

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from convert.pipeline import convert
from convert.precision import choose
from convert.settings import Settings
from tests.support import models
from tests.support.subject import Subject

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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind, **settings): a converted tiny model, shared by the tests that only read it."""

    @cache
    def checkpoint(kind, seed):
        folder = tmp_path_factory.mktemp("tiny") / kind
        model, tokenizer = models.build(kind, folder, seed=seed)
        model.save_pretrained(folder)
        return model, tokenizer, folder

    @cache
    def make(kind, seed=0, **chosen):
        return Subject.converted(*checkpoint(kind, seed), save=False, **chosen)

    return make


@pytest.fixture(scope="session")
def with_shortcuts(tmp_path_factory):
    """with_shortcuts(kind, **settings): a tiny model with a real one's draft and shortlists."""

    @cache
    def make(kind, **chosen):
        folder = tmp_path_factory.mktemp("shortcuts") / kind
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(choose, "LARGE_HEAD", 0)
            return Subject.converted(*models.build(kind, folder), folder, **chosen)

    return make


@pytest.fixture
def build(tmp_path):
    """build(kind, **config): a model, its tokenizer and its folder, for a test to alter."""

    def make(kind, **changes):
        folder = tmp_path / kind
        return *models.build(kind, folder, **changes), folder

    return make


@pytest.fixture(scope="session")
def t5_small(tmp_path_factory):
    """t5_small(**settings): the real model's bundle."""

    @cache
    def make(**chosen):
        folder = tmp_path_factory.mktemp("t5-small") / "bundle"
        return convert("t5", "google-t5/t5-small", folder, Settings(**chosen))[0]

    return make
