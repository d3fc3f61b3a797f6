"""Sources on the hub: revisions, subfolders, and the commit that a bundle records."""

import json

import pytest
from huggingface_hub import _snapshot_download as snapshots

import runtime
from convert.errors import CheckpointError
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager, models
from tests.support.files import tercet


def saved(folder, seed=0):
    model, _ = models.build("gpt2", folder, seed=seed)
    model.save_pretrained(folder)
    return model


def assert_is(bundle, model):
    with runtime.load(bundle) as loaded:
        (best,) = loaded.search([5, 6, 7], max_new_tokens=8)
    assert best.token_ids == eager.tokens(model, [5, 6, 7], max_new_tokens=8)


@pytest.mark.parametrize("named", [["example/model", "--revision", "v2"], ["example/model@v2"]])
def test_a_revision_is_converted_and_its_commit_recorded(hub, tmp_path, monkeypatch, named):
    monkeypatch.chdir(tmp_path)
    saved(hub.snapshot("example/model"))
    snapshot = hub.snapshot("example/model", "v2")
    model = saved(snapshot, seed=1)
    assert tercet("convert", "auto", *named).status == 0
    assert_is("models/model-onnx", model)
    source = json.loads(tercet("inspect", "models/model-onnx", "--json").out)["source"]
    assert (source["name"], source["commit"]) == ("example/model", snapshot.name)
    saved(hub.snapshot("example/model", "v2", version=1), seed=2)  # the branch moves on
    assert tercet("parity", "models/model-onnx").status == 0
    assert tercet("parity", "models/model-onnx", "--revision", "v2").status == 1


@pytest.mark.parametrize("on_hub", [True, False])
def test_a_subfolder_may_use_the_tokenizer_at_the_top(hub, tmp_path, on_hub):
    top = hub.snapshot("example/runs") if on_hub else tmp_path / "runs"
    saved(top)
    model, _ = models.build("gpt2", tmp_path / "unused", seed=1)
    model.save_pretrained(top / "tuned/best")
    source = "example/runs" if on_hub else top
    bundle, _ = convert("auto", source, tmp_path / "out", Settings(subfolder="tuned/best/"))
    assert_is(bundle, model)
    assert isinstance(runtime.generate(bundle, "text", max_new_tokens=2), str)
    assert tercet("parity", bundle).status == 0


@pytest.mark.parametrize(
    ("source", "settings", "named"),
    [
        ("example/model", {"revision": "v9"}, "the revision v9"),
        ("example/model@main", {"revision": "v9"}, "one revision"),
        ("example/model", {"subfolder": "nowhere"}, "subfolder nowhere"),
        ("example/model", {"subfolder": "../other"}, "inside the source"),
        (".", {"revision": "main"}, "is a folder"),
    ],
)
def test_a_wrong_revision_or_subfolder_is_named(hub, tmp_path, source, settings, named):
    saved(hub.snapshot("example/model"))
    with pytest.raises(runtime.TercetError, match=named):
        convert("auto", source, tmp_path / "out", Settings(**settings))


def test_an_offline_cache_needs_only_the_files_that_are_read(hub, tmp_path):
    snapshot = hub.snapshot("example/model")
    model = saved(snapshot)
    # The client keeps the repository's listing, and offline it checks the cache against that.
    names = [*(path.name for path in snapshot.iterdir()), "LICENSE.txt", "merges.txt", "vocab.json"]
    entry = snapshots.TreeCacheEntry(size=1, blob_id="0" * 40)
    snapshots.write_tree_cache(str(snapshot.parents[1]), snapshot.name, dict.fromkeys(names, entry))
    assert_is(convert("auto", "example/model", tmp_path / "out")[0], model)
    assert tercet("parity", tmp_path / "out").status == 0
    for needed in ("model.safetensors", "chat_template.jinja", "generation_config.json"):
        (snapshot / needed).rename(tmp_path / needed)
        with pytest.raises(CheckpointError, match="the hub did not serve"):
            convert("auto", "example/model", tmp_path / "again")
        (tmp_path / needed).rename(snapshot / needed)
