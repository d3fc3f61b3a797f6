"""Whisper checkpoints as fine-tuning leaves them, and the real ones."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import runtime
from convert.errors import CheckpointError, ParityError
from convert.parity.speech_trials import BUILT_IN_SPEECH
from convert.pipeline import convert
from convert.settings import Settings
from runtime.inputs import spectrogram
from runtime.inputs.audio import read_samples
from tests.support import speech
from tests.support.files import copy_of, edit_json, tercet
from tests.support.speech import assert_matches, assert_words_match, noise, wav_bytes
from tests.support.subject import Subject
from tests.test_adapters import adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUDIO = [noise(3)]


@pytest.fixture
def copied(tiny, tmp_path):
    """The tiny Whisper's folder, for a test to alter, and a function that converts it."""
    original = tiny("whisper")
    folder = copy_of(original.source, tmp_path)
    return folder, lambda: Subject.converted(original.eager, original.tokenizer, folder, save=False)


@pytest.mark.parametrize("task_type", [None, "SEQ_2_SEQ_LM"])
def test_a_lora_adapter_is_merged(build, tmp_path, task_type):
    model, tokenizer, base = build("whisper")
    model.save_pretrained(base)
    targets = ["q_proj", "v_proj", "fc1", "conv2"]
    adapted = adapt(model, tmp_path / "lora", base, target_modules=targets, task_type=task_type)
    model = adapted.merge_and_unload()
    assert_matches(Subject.converted(model, tokenizer, tmp_path / "lora", save=False), AUDIO)


@pytest.mark.parametrize("form", ["named", "forced"])
def test_a_fine_tunes_language_and_task_are_the_defaults(copied, form):
    folder, converted = copied
    path = folder / "generation_config.json"
    ids = json.loads(path.read_text())
    forced = [[1, ids["lang_to_id"]["<|zh|>"]], [2, ids["task_to_id"]["translate"]]]
    named = {"language": "chinese", "task": "translate"}
    edit_json(path, **(named if form == "named" else {"forced_decoder_ids": forced}))
    subject = converted()
    (expected,) = assert_matches(subject, AUDIO, **named)
    assert subject.model.transcribe(AUDIO[0], **speech.UNFILTERED) == expected
    assert "sets the language" in subject.report.table()
    detected = subject.model.transcribe(AUDIO[0], "auto", "transcribe", **speech.UNFILTERED)
    assert [detected] == assert_matches(
        subject, AUDIO, language=detected.language, task="transcribe"
    )


def test_an_old_fine_tune_needs_neither_token_lists_nor_tokenizer_json(copied, tiny):
    folder, converted = copied
    lists = ("lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id")
    edit_json(folder / "generation_config.json", remove=[*lists, "is_multilingual"])
    tiny("whisper").tokenizer.backend_tokenizer.model.save(str(folder))
    added = tiny("whisper").tokenizer.added_tokens_decoder.items()
    entries = {id: {"content": x.content, "special": x.special} for id, x in added}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=entries)
    (folder / "tokenizer.json").unlink()
    assert_matches(converted(), AUDIO, prompt="The ferry")


def test_a_distilled_model_with_its_teachers_alignment_heads_gets_the_upper_layers(build):
    model, tokenizer, folder = build("whisper")
    model.generation_config.alignment_heads = [[10, 12], [1, 0]]
    subject = Subject.converted(model, tokenizer, folder)
    assert "no usable alignment_heads" in subject.report.table()
    model.generation_config.alignment_heads = [[1, head] for head in range(4)]
    assert_words_match(subject, subject.model, AUDIO[0], language="en")


def test_an_untied_head_and_a_processors_own_file_are_read(build):
    model, tokenizer, folder = build("whisper", tie_word_embeddings=False)
    assert not torch.equal(model.proj_out.weight, model.get_decoder().embed_tokens.weight)
    (folder / "preprocessor_config.json").unlink()
    transformers.WhisperProcessor(speech.extractor_for(model), tokenizer).save_pretrained(folder)
    assert_matches(Subject.converted(model, tokenizer, folder), AUDIO)


def test_missing_or_foreign_files_are_named(copied, tiny):
    folder, converted = copied
    edit_json(folder / "preprocessor_config.json", feature_size=128)
    with pytest.raises(CheckpointError, match="128 mel bands"):
        converted()
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(CheckpointError, match="--tokenizer openai/whisper"):
        converted()
    shutil.copy(tiny("whisper").source / "preprocessor_config.json", folder)
    with pytest.raises(CheckpointError, match="not Whisper's"):
        convert("auto", folder, folder.parent / "out", Settings(tokenizer=str(tiny("bart").source)))


def test_a_wrong_spectrogram_or_alignment_fails_parity(copied, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(spectrogram, "_DYNAMIC_RANGE", 7)
        with pytest.raises(ParityError, match="spectrogram differs"):
            copied[1]()
    from convert import families

    mark = families.with_alignment_heads
    monkeypatch.setattr(families, "with_alignment_heads", lambda x, y: mark(x, [[0, 0], *y[1:]]))
    with pytest.raises(ParityError, match="first in alignment"):
        copied[1]()


def test_samples_are_audio_for_whisper_and_text_for_the_rest(tiny, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/talk.wav").write_bytes(wav_bytes(noise(5)))
    (tmp_path / "lines.txt").write_text("Hello.\n")
    whisper, flags = tiny("whisper"), ["--precision", "int8", "--min-agreement", 0.5]
    command = ["convert", "whisper", whisper.source, "-o", tmp_path / "out", *flags]
    outcome = tercet(*command, "--samples", tmp_path / "mine")
    assert (outcome.status, outcome.err.count("'talk.wav'")) == (0, 2)
    assert "talk" not in (tmp_path / "out/tercet.json").read_text()
    assert (
        "6 of 6 identical" in tercet("parity", whisper.bundle, "--samples", tmp_path / "mine").out
    )
    assert "audio file" in tercet("parity", whisper.bundle, "--samples", tmp_path / "lines.txt").err
    assert "reads text" in tercet("parity", tiny("t5").bundle, "--samples", tmp_path / "mine").err


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.parametrize("name", ["whisper-tiny", "whisper-tiny.en"])
def test_a_real_whisper_gives_transformers_tokens_and_words_and_no_text_for_silence(tmp_path, name):
    source = f"openai/{name}"
    eager = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    subject = Subject(eager, tokenizer, source, *convert("whisper", source, tmp_path / "out"))
    clips = [np.concatenate(list(read_samples(x, speech.RATE))) for x in BUILT_IN_SPEECH]
    long = np.concatenate(clips[:3])
    assert_matches(subject, [*clips[2:4], long])
    assert_matches(subject, [long], num_beams=3, condition_on_prev_tokens=True)

    pipeline = transformers.pipeline("automatic-speech-recognition", source)
    settings = {"num_beams": 1, "temperature": 0.0}
    theirs = pipeline(long.copy(), return_timestamps="word", generate_kwargs=settings)["chunks"]
    ours = speech.word_rows(subject.model.transcribe(long, word_timestamps=True, temperature=0))
    assert [row[0] for row in ours] == [x["text"].strip() for x in theirs]
    errors = np.abs(np.subtract([row[1:] for row in ours], [x["timestamp"] for x in theirs]))
    assert (errors.max(axis=1) <= 0.04).mean() >= 0.95

    silence = np.zeros(40 * speech.RATE)
    assert subject.model.transcribe(silence) == runtime.Transcript(
        "", "en" if ".en" in name else None, 40, []
    )
