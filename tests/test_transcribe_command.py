"""`tercet transcribe`: its formats, its files, and going on after a kill."""

import html
import json
import os
import re
from dataclasses import asdict

import pytest
from filelock import FileLock

from runtime.jobs.transcripts import formats
from runtime.jobs.transcripts.journal import Journal
from runtime.tasks.transcription import recording
from runtime.tasks.transcription.transcript import Segment, Transcript
from tests.support.files import tercet
from tests.support.speech import encode, noise, wav_bytes
from tests.support.spies import count_calls

OPTIONS = {"temperature": 0, "max_new_tokens": 8}
FLAGS = ["--temperature", 0, "--max-new-tokens", 8, "--threads", 1]


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """In a folder with in/a.wav, in/more/b.flac and a file that is no recording."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in/more").mkdir(parents=True)
    (tmp_path / "in/a.wav").write_bytes(wav_bytes(noise(7)))
    (tmp_path / "in/notes.txt").write_text("Not audio.")
    (tmp_path / "in/._a.wav").write_text("What macOS leaves on a memory stick.")
    encode(tmp_path / "in/more/b.flac", noise(1, seed=1), "flac")
    return lambda *x, **named: tercet("transcribe", tiny("whisper").bundle, *FLAGS, *x, **named)


def written(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".tercet" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in files}


def cues(text):
    """(start, end, text), read with no library."""
    time = r"(\d\d):(\d\d):(\d\d)[.,](\d\d\d)"
    found = re.findall(rf"^{time} --> {time}\n(.*)\n\n", text, re.MULTILINE)
    seconds = lambda h, m, s, ms: int(h) * 3600 + int(m) * 60 + float(f"{s}.{ms}")  # noqa: E731
    return [(seconds(*x[:4]), seconds(*x[4:8]), x[8]) for x in found]


def test_each_format_holds_what_the_api_gives(run, tiny, tmp_path):
    expected = tiny("whisper").model.transcribe("in/a.wav", word_timestamps=True, **OPTIONS)
    spoken = [x for x in expected.segments if x.text]
    assert run("in/a.wav").out == "".join(f"{x.text}\n" for x in spoken)
    assert run("-", stdin=wav_bytes(noise(7))).out == run("in/a.wav").out
    assert run("in/a.wav", "-o", "a.json", "--word-timestamps").status == 0
    assert json.loads((tmp_path / "a.json").read_bytes()) == {"file": "a.wav"} | asdict(expected)
    for name in ("srt", "vtt"):
        text = run("in/a.wav", "--output-format", name).out
        assert text.startswith("WEBVTT\n\n" if name == "vtt" else "1\n")
        assert [x[:2] for x in cues(text)] == [(x.start, x.end) for x in spoken]


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_text_that_looks_like_markup_stays_text(format):
    text = r"a <i>b</i> {\p1} c:\new & {d} -->" + "\n\ne"
    transcript = Transcript(text, "en", 4000, [Segment(3601.5, 3602, text, [], None)])
    ((start, end, shown),) = cues(formats.render(transcript, format, "a.wav"))
    assert (start, end) == (3601.5, 3602)
    assert not re.search(r"<i>|\{\\|-->", shown)
    assert html.unescape(shown).replace("\u2060", "") == text.replace("\n\n", " ")


def test_a_folder_keeps_its_shape_and_a_bad_file_fails_alone(run, tmp_path):
    (tmp_path / "in/broken.mp3").write_bytes(b"")
    encode(tmp_path / "in/a.mp4", None, None, video=True)
    outcome = run("in", "-o", "out")
    assert outcome.status == 1
    assert re.search(r"a\.mp4 has no audio(.|\n)*broken\.mp3(.|\n)*2 of 4 rec", outcome.err)
    alone = {"a.wav.txt": run("in/a.wav").out, "more/b.txt": run("in/more/b.flac").out}
    assert written(tmp_path / "out") == alone
    assert run("in").out == "==> in/a.wav <==\n{}==> in/more/b.flac <==\n{}".format(*alone.values())
    lines = run("in", "--output-format", "json").out.split("\n")[:-1]
    assert [json.loads(x)["file"] for x in lines] == ["in/a.wav", "in/more/b.flac"]


def test_only_its_own_unchanged_transcript_of_the_same_audio_is_replaced(run, tmp_path):
    out = tmp_path / "out"
    (out / "more").mkdir(parents=True)
    (out / "more/b.txt").write_text("Mine.")
    assert "b.txt exists already" in run("in", "-o", out).err
    first = written(out)
    assert first["more/b.txt"] == "Mine."
    assert "another recording" in run("in/more/b.flac", "-o", out / "a.txt").err
    assert "1 of 1 recordings were transcribed already" in run("in/a.wav", "-o", out).err
    assert written(out) == first
    assert run("in/a.wav", "-o", out, "--prompt", "The ferry").status == 0
    assert written(out) != first
    (out / "a.txt").write_text("Corrected.")
    assert "has changed since" in run("in/a.wav", "-o", out).err
    assert written(out)["a.txt"] == "Corrected."
    with FileLock(out / ".tercet/c.txt.lock"):
        assert "Another run" in run("in/a.wav", "-o", out / "c.txt").err


@pytest.mark.parametrize("mode", ["--condition-on-prev-tokens", "--batched"])
def test_a_killed_run_goes_on_inside_a_recording(run, tmp_path, monkeypatch, mode):
    arguments, append = ["in/a.wav", mode, "--word-timestamps", "-o"], Journal.append
    windows = count_calls(monkeypatch, recording, "window_job")
    run(*arguments, "whole.json")
    whole = len(windows)

    def killed(journal, *advance):
        append(journal, *advance)
        if len(journal.advances) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", killed)
        assert run(*arguments, "resumed.json").status
    assert not (tmp_path / "resumed.json").exists()
    with (tmp_path / ".tercet/resumed.json").open("ab") as file:
        file.write(b'[[{"start":1.0,"te')
    windows.clear()
    assert run(*arguments, "resumed.json").status == 0
    assert len(windows) == whole - 2
    assert (tmp_path / "resumed.json").read_bytes() == (tmp_path / "whole.json").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["in", "-o", "all.srt"], "takes a folder"),
        (["in", "--output-format", "vtt"], "its own subtitles"),
        (["in/a.wav", "-o", "a.srt", "--output-format", "vtt"], "says otherwise"),
        (["in/a.wav", "in/more/a.wav", "-o", "out"], "would both be written"),
        (["in/a.wav", "-o", os.devnull], "a regular file"),
        (["-", "-o", "a.txt"], "Standard input"),
        (["in/a.wav", "--language", "xx"], "Unknown language"),
        (["in/a.wav", "-o", "out", "--word-timestamps"], "needs --output-format json"),
    ],
)
def test_a_command_that_cannot_work_is_refused_before_any_work(run, tmp_path, arguments, named):
    outcome = run(*arguments)
    assert outcome.status == 2
    assert named in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_each_kind_of_bundle_says_which_command_to_call(run, tiny):
    whisper = tiny("whisper").bundle
    assert "`tercet transcribe`" in tercet("generate", whisper, "--input", "in/notes.txt").err
    assert "`tercet generate`" in tercet("transcribe", tiny("t5").bundle, "in/a.wav").err
    assert "de en zh" in tercet("inspect", whisper).out
    timed = tercet("bench", whisper, "--input", "in/more/b.flac", "--max-new-tokens", 2, "--json")
    assert json.loads(timed.out)["batched_times_real_time"] > 0


def test_an_ensemble_of_a_model_with_itself_gives_its_text(run, tiny):
    assert run("in/a.wav", "--with", tiny("whisper").bundle).out == run("in/a.wav").out
