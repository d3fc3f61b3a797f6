"""The manual's commands and snippets, run as written, with tiny models under the real names."""

import re
import shlex
import shutil

import pytest

from convert.pipeline import convert
from runtime.commands.flags import SPEECH_FLAGS
from runtime.core.options import OPTION_NAMES
from runtime.tasks.transcription.options import DECODING_OPTIONS, SpeechOptions
from tests.support import models, speech, tokenizers
from tests.support.docs import PAGES, ROOT, all_blocks
from tests.support.files import tercet

STAND_INS = {
    "model_files": ("t5", {}),
    "google-t5/t5-small": ("t5", {}),
    "google/flan-t5-small": ("t5-v1.1", {}),
    "google/flan-t5-base": ("t5-v1.1", {"seed": 1}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", {}),
    "openai-community/gpt2": ("gpt2", {}),
    "facebook/nllb-200-distilled-600M": ("m2m_100", {"tokenizer": tokenizers.nllb}),
}
RUN_ELSEWHERE = ("torch.jit.load", "import ray")  # on the real t5-small, and on a cluster

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name, (kind, changes) in STAND_INS.items():
        model, _ = models.build(kind, folder / name, **changes)
        model.generation_config.max_new_tokens = 8
        model.save_pretrained(folder / name)
        convert("auto", folder / name, folder / f"models/{name.rpartition('/')[2]}-onnx")
    model, _ = speech.build("whisper", folder / "openai/whisper-base")
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(folder / "openai/whisper-base")
    (folder / "recordings").mkdir()
    for name in ("talk.mp3", "recordings/talk.mp3"):
        speech.encode(folder / name, speech.noise(1), "libmp3lame")
    (folder / "news.txt").write_text("The ferry leaves at seven.\nPrices rose.\n")
    (folder / "articles.csv").write_text("id,body\n1,The ferry leaves at seven.\n")
    return folder


@every_page
def test_commands_and_snippets_run(prepared, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "here"))
    names = {}
    for language, code in all_blocks(page):
        if language == "python" and not any(part in code for part in RUN_ELSEWHERE):
            exec(code, names)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            command, *arguments = shlex.split(line, comments=True) or [""]
            if command == "convert":
                outcome = tercet("convert", *arguments, "--force", "--min-agreement", "0.3")
                assert outcome.status == 0, (line, outcome.err)
            elif command == "tercet":
                outcome = tercet(*arguments)
                assert outcome.status == 0, (line, outcome.err)
            elif command == "make":
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
            ], target


def test_every_option_is_documented():
    text = (ROOT / "docs/decoding.md").read_text(encoding="utf-8")
    assert [name for name in OPTION_NAMES if f"`{name}`" not in text] == []
    text = (ROOT / "docs/speech.md").read_text(encoding="utf-8")
    names = [*SpeechOptions.__struct_fields__, *DECODING_OPTIONS]
    assert [name for name in names if f"`{name}`" not in text] == []
    assert set(SPEECH_FLAGS) == set(names) - {"logits_processor"}
