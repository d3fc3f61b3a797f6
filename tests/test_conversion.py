"""The `convert` and `parity` commands: what they print, what they refuse, and what they leave."""

import json
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

import runtime
from convert import pipeline
from convert.errors import OutputError, ParityError
from convert.network import biases
from convert.network.architecture import Weight
from convert.pipeline import convert
from runtime.decoding import logits_processors as filters
from runtime.text.tokenizer import Tokenizer
from tests.support.files import copy_of, corrupt_weight, edit_json, tercet


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_convert_shows_its_stages_and_ends_with_working_python(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    subject = tiny("t5")
    outcome = tercet("convert", "t5", subject.source, "--format", "onnx")
    assert outcome.status == 0
    assert all(f"[{stage}/5]" in outcome.err for stage in range(1, 6))
    assert "Parity passed" in outcome.err
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["t5-onnx"]
    exec(outcome.out)
    assert capsys.readouterr().out == subject.model.generate("your text") + "\n"
    assert tercet("parity", "models/t5-onnx").status == 0


@pytest.mark.parametrize("settings", [{}, {"layout": "standard"}, {"format": "torchscript"}])
def test_a_bundle_is_movable_and_names_no_absolute_path(tiny, tmp_path, settings):
    subject = tiny("bart", **settings)
    moved = copy_of(subject.bundle, tmp_path / "elsewhere with spaces é")
    assert runtime.generate(moved, "a", max_new_tokens=5) == subject.model.generate(
        "a", max_new_tokens=5
    )
    files = list(contents(moved).values())
    for archive in map(zipfile.ZipFile, moved.glob("*.pt")):
        files += map(archive.read, archive.namelist())
    for path in (subject.source.parent, Path(pipeline.__file__).parent, sys.prefix):
        assert not any(str(path).encode() in data for data in files)


@pytest.mark.parametrize(
    ("graph", "weight", "tensor"),
    [
        ("encoder", "encoder.block.1.layer.1.DenseReluDense.wi", "last_hidden_state"),
        ("encoder", "relative_attention_bias", "last_hidden_state"),
        ("decoder_init", "block.1.layer.1.EncDecAttention.k", "cross.1.key"),
        ("decoder_with_past", "decoder.block.0.layer.2.DenseReluDense.wo", "present.1.key"),
        ("decoder_with_past", "lm_head", "logits"),
    ],
)
def test_one_corrupted_weight_fails_parity_by_graph_and_tensor(
    tiny, tmp_path, graph, weight, tensor
):
    subject = tiny("t5-v1.1")
    bundle = copy_of(subject.bundle, tmp_path)
    corrupt_weight(bundle, f"{graph}.onnx", weight)
    outcome = tercet("parity", bundle, "--source", subject.source, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["passed"]) == (1, False)
    assert report["failure"].startswith(
        f"The {graph} graph differs from eager mode, first in {tensor}"
    )


@pytest.mark.parametrize(
    ("owner", "name", "fault", "named"),
    [
        (biases, "_PADDING", Weight.of("no_mask", torch.zeros(2)), "encoder graph"),
        (Tokenizer, "encode", lambda self, text, as_target=False: [5], "The tokenizer gives"),
        (
            filters.LogitsProcessors,
            "_forced",
            lambda self, history: [7] * (len(history) == 3),
            "Generation",
        ),
    ],
)
def test_a_failed_conversion_leaves_nothing_and_harms_nothing(
    tiny, tmp_path, monkeypatch, owner, name, fault, named
):
    subject = tiny("t5")
    existing = copy_of(subject.bundle, tmp_path)
    before = contents(existing)
    monkeypatch.setattr(owner, name, fault)
    for output in (existing, tmp_path / "new"):
        with pytest.raises(ParityError, match=named):
            convert("t5", subject.source, output, force=True)
    assert list(tmp_path.iterdir()) == [existing]
    assert contents(existing) == before


def test_an_interrupted_conversion_leaves_nothing(tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = tiny("t5").source
    monkeypatch.setattr(pipeline, "check_parity", interrupt)
    assert tercet("convert", "t5", source, "-o", tmp_path / "out").status == 130
    assert list(tmp_path.iterdir()) == []


def test_a_killed_conversion_leaves_no_bundle_and_the_next_one_tidies_up(tiny, tmp_path):
    source, output = tiny("t5").source, tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "convert", "t5", source, "-o", output]) as process:
        while process.poll() is None and not any(tmp_path.rglob("weights.bin")):
            time.sleep(0.002)
        process.kill()
    assert not any(tmp_path.rglob("tercet.json"))
    convert("t5", source, output)
    assert list(tmp_path.iterdir()) == [output]


def test_force_replaces_only_a_bundle(tiny, tmp_path):
    source, output = tiny("bart").source, copy_of(tiny("t5").bundle, tmp_path)
    with pytest.raises(OutputError, match="--force"):
        convert("bart", source, output)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        convert("bart", source, output, force=True)
    (output / "notes.txt").unlink()
    convert("bart", source, output, force=True)
    assert runtime.load(output).bundle.manifest.source.model_type == "bart"
    before = contents(source)
    with pytest.raises(OutputError, match="even --force"):
        convert("bart", source, source, force=True)
    assert contents(source) == before


def test_two_conversions_do_not_share_an_output(tiny, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    with (
        FileLock(tmp_path / ".out.partial/lock"),
        pytest.raises(OutputError, match="Another conversion"),
    ):
        convert("t5", tiny("t5").source, tmp_path / "out")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def poison(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["encoder.final_layer_norm.weight"][0] = float("nan")
    save_file(tensors, folder / "model.safetensors")


def remove(folder, *patterns):
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda x: remove(x, "config.json"), "no config.json"),
        (lambda x: remove(x, "model.safetensors"), "no weights"),
        (lambda x: remove(x, "tokenizer.json", "spiece.model"), "no tokenizer vocabulary"),
        (lambda x: truncate(x / "model.safetensors"), "may be truncated"),
        (lambda x: truncate(x / "config.json"), "config.json"),
        (lambda x: truncate(x / "tokenizer.json"), "the tokenizer"),
        (
            lambda x: (x / "model.safetensors").write_text(
                "version https://git-lfs.github.com/spec/v1"
            ),
            "git lfs pull",
        ),
        (lambda x: edit_json(x / "config.json", d_ff=64), "config.json implies [64, 32]"),
        (lambda x: edit_json(x / "config.json", d_ff="wide"), "d_ff"),
        (lambda x: edit_json(x / "config.json", remove=["model_type"]), "no model_type"),
        (lambda x: edit_json(x / "generation_config.json", num_beams=0), "num_beams"),
        (poison, "encoder.final_layer_norm.weight holds NaN"),
    ],
)
def test_a_damaged_checkpoint_gets_a_clear_answer(tiny, tmp_path, damage, named):
    source = copy_of(tiny("t5").source, tmp_path)
    damage(source)
    outcome = tercet("convert", "t5", source, "-o", tmp_path / "out")
    assert outcome.status == 2
    assert named in outcome.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "named"), [("bart", "Use 't5'"), ("t6", "This checkpoint's is 't5'")]
)
def test_a_wrong_family_names_the_right_one(tiny, tmp_path, family, named):
    outcome = tercet("convert", family, tiny("mt5").source, "-o", tmp_path / "out")
    assert (outcome.status, named in outcome.err) == (2, True)


def test_parity_tells_errors_from_drift(tiny, tmp_path):
    subject = tiny("t5")
    moved = copy_of(subject.bundle, tmp_path)
    assert tercet("parity", tmp_path / "nowhere").status == 2
    assert "--source" in tercet("parity", moved).err
    assert tercet("parity", moved, "--source", tiny("bart").source).status == 2
    other = tercet("parity", moved, "--source", tiny("t5", seed=1).source)
    assert (other.status, "not the weight files" in other.err) == (1, True)


def test_inspect_describes_a_bundle(tiny):
    import hashlib

    subject = tiny("t5")
    facts = json.loads(tercet("inspect", subject.bundle, "--json").out)
    assert (
        facts["source"]["sha256"]
        == hashlib.sha256((subject.source / "model.safetensors").read_bytes()).hexdigest()
    )
    assert list(facts["graphs"]["cpu"]) == ["encoder", "decoder_init", "decoder_with_past", "draft"]
    assert (facts["precision"], facts["parity"]["passed"], facts["devices"]["cpu"]) == (
        "fp32",
        True,
        "usable",
    )
    assert "passed 10 checks" in tercet("inspect", subject.bundle).out
