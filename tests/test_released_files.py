"""Bundles and progress files that a release wrote must open, whole, in every later release."""

import json
import shutil
from pathlib import Path

import pytest

import runtime
from convert.settings import _PRECISIONS
from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import FORMAT_VERSION
from tests.support.files import tercet

BUNDLES, JOBS = (Path(__file__).parent / "data" / name for name in ("bundles", "jobs"))
RECORDED = {
    name: calls
    for path in sorted(BUNDLES.glob("v*.json"))
    for name, calls in json.loads(path.read_text(encoding="utf-8")).items()
}


def test_every_earlier_format_and_every_layout_and_precision_is_kept():
    manifests = [Bundle.open(BUNDLES / name).manifest for name in RECORDED]
    assert {x.format_version for x in manifests} >= set(range(1, FORMAT_VERSION))
    assert {(x.format, x.layout, x.precision) for x in manifests} == {
        (*kind, precision) for kind, precisions in _PRECISIONS.items() for precision in precisions
    }


def assert_recorded_answers(model, name):
    tolerance = 1e-3 if model.bundle.manifest.precision == "fp32" else 0.2
    for call in RECORDED[name]:
        options = call["options"]
        if model.bundle.manifest.format_version == 1:  # the changelog's upgrade step
            options = options | {"skip_special_tokens": True}
        (best,) = model.search(call["input"], **options)
        assert (best.token_ids, best.text) == (call["token_ids"], call["text"])
        assert best.score == pytest.approx(call["score"], abs=tolerance)
        assert model.generate(call["input"], **options) == call["text"]


@pytest.mark.parametrize("name", RECORDED)
def test_a_released_bundle_gives_its_recorded_answers(name):
    with runtime.load(BUNDLES / name, "cpu") as model:
        assert_recorded_answers(model, name)


@pytest.mark.parametrize("ending", ["txt", "csv", "jsonl"])
def test_a_job_that_a_release_began_ends_as_that_release_would_end_it(tmp_path, ending):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs")
    source, output = jobs / f"in.{ending}", jobs / f"v1-killed.{ending}"
    flags = ["--output", output, "--max-new-tokens", 6, "--target-prefix", "<extra_id_0> the"]
    flags += [] if ending == "jsonl" else ["--input", source]  # that one read standard input
    for done in (3, 6):
        outcome = tercet("generate", BUNDLES / "v1-fast-fp32", *flags, stdin=source.read_bytes())
        assert f"Resuming after {done} records" in outcome.err
        assert output.read_bytes() == (jobs / f"v1-whole.{ending}").read_bytes()
    other = tercet("generate", BUNDLES / "v1-t5", *flags, stdin=source.read_bytes())
    assert "another bundle" in other.err
