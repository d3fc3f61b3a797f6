"""Reading audio as people really save it, and the spectrogram that is made of it."""

import http.server
import io
import threading
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import runtime
from convert.parity.speech_reference import spectrogram
from convert.parity.speech_trials import BUILT_IN_SPEECH
from runtime.bundle.manifest import Speech
from runtime.core import limits
from runtime.inputs import audio
from runtime.inputs.spectrogram import MelTransform, Spectrogram
from runtime.tasks.transcription.silence import is_steady
from tests.support.speech import RATE, encode, noise, wav_bytes

SOUND = noise(1.5)


def read(source):
    return np.concatenate(list(audio.read_samples(source, RATE)))


def transform_of(extractor):
    sizes = {name: getattr(extractor, name) for name in ("sampling_rate", "n_fft", "hop_length")}
    spec = Speech(**dict.fromkeys(Speech.__struct_fields__) | sizes)
    return MelTransform(spec, extractor.mel_filters.T.astype(np.float32), extractor.nb_max_frames)


TRANSFORM = transform_of(transformers.WhisperFeatureExtractor())


@settings(max_examples=30)
@given(st.integers(1, 5 * RATE), st.sampled_from([80, 128]), st.integers(1000, 40_000))
def test_the_spectrogram_is_transformers_however_the_audio_arrives(count, bands, block):
    extractor = transformers.WhisperFeatureExtractor(bands, chunk_length=1)
    samples = noise(5)[:count] * np.linspace(0, 1, count, dtype=np.float32) ** 8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audio, "_BLOCK", block)
        with closing(Spectrogram(samples, transform_of(extractor))) as ours:
            found = ours.read(0, ours.frames).T
    np.testing.assert_allclose(found, spectrogram(extractor, samples), atol=2e-4)


def test_every_form_of_the_same_samples_reads_alike(tmp_path):
    path = tmp_path / "pipe:é %d.wav"  # FFmpeg would take this name for a protocol
    path.write_bytes(data := wav_bytes(SOUND))
    stereo = wav_bytes(np.stack([SOUND, SOUND], 1))
    flac = encode(tmp_path / "a.flac", SOUND, "flac").rename(tmp_path / "misnamed.mp3")
    arrays = [SOUND.astype(float), (SOUND * 2**15).astype(np.int16), torch.tensor(SOUND), [*SOUND]]
    for source in [path, str(path), data, io.BytesIO(data), stereo, flac, *arrays]:
        np.testing.assert_array_equal(read(source), SOUND)


@pytest.mark.parametrize(
    ("name", "codec", "more"),
    [
        ("a.mp3", "libmp3lame", {"rate": 44100, "layout": "stereo"}),
        ("a.m4a", "aac", {"rate": 48000}),
        ("a.ogg", "libopus", {"rate": 48000, "layout": "stereo"}),
        ("a.wav", "pcm_s24le", {"rate": 96000, "layout": "7.1"}),
        ("a.wav", "pcm_mulaw", {"rate": 8000}),
        ("a.mp4", "aac", {"rate": 44100, "video": True}),
        ("a.mkv", "flac", {"video": True, "delay": 0.5}),
    ],
)
def test_any_format_rate_and_layout_gives_the_sound_on_time(tmp_path, name, codec, more):
    tone = (0.4 * np.sin(np.arange(RATE) ** 1.2 / 50)).astype(np.float32)
    found = read(encode(tmp_path / name, tone, codec, **more))
    start = round(more.get("delay", 0) * RATE)
    assert not found[: max(0, start - 100)].any()
    assert np.abs(found[start : start + RATE] - tone).mean() < 0.03


def test_a_stream_may_change_its_rate_and_channels(tmp_path):
    parts = [encode(tmp_path / "a.aac", SOUND, "aac", 48000, "stereo").read_bytes()]
    parts.append(encode(tmp_path / "b.aac", SOUND, "aac", 22050).read_bytes())
    assert len(read(b"".join(parts))) / RATE == pytest.approx(3, abs=0.15)


def test_mp3s_that_were_joined_with_their_tags_are_read_whole(tmp_path):
    tag = b"TAG" + "Café".encode("latin-1").ljust(125, b"\0")
    one = encode(tmp_path / "a.mp3", SOUND, "libmp3lame").read_bytes() + tag
    assert len(read(one * 3)) / RATE == pytest.approx(4.5, abs=0.5)


def bad_inputs(folder):
    scrambled = bytearray(encode(folder / "whole.m4a", noise(8), "aac").read_bytes())
    scrambled[9000:19_000] = np.random.default_rng(0).bytes(10_000)
    return {
        "no audio track": encode(folder / "mute.mp4", None, None, video=True),
        "cannot be opened: Invalid data": b"This is text, and no recording.",
        "is empty": wav_bytes(SOUND)[:44],
        "is damaged after": bytes(scrambled),
        "is cut short": encode(folder / "a.mp3", noise(8), "libmp3lame").read_bytes()[:9000],
        "No such file": folder / "missing.wav",
        "Is a directory": folder,
        "open as text": io.StringIO(),
        r"shape \(2, 24000\)": np.stack([SOUND, SOUND]),
        "holds the sample nan": SOUND * np.nan,
        "run from -1 to 1": SOUND * 2**15,
        "not this NoneType": None,
    }


def test_bad_audio_gets_an_error_that_names_the_cause(tmp_path):
    for named, source in bad_inputs(tmp_path).items():
        with pytest.raises(runtime.InputError, match=named):
            Spectrogram(source, TRANSFORM)


def test_a_wav_from_a_pipe_needs_no_true_length():
    data = bytearray(wav_bytes(SOUND))
    data[4:8] = data[40:44] = b"\xff" * 4
    np.testing.assert_array_equal(read(bytes(data)), SOUND)


def test_a_recording_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIO_HOURS", 1 / 3600)
    with pytest.raises(runtime.InputError, match="over the limit"):
        Spectrogram(SOUND, TRANSFORM)


def test_a_playlist_opens_neither_files_nor_addresses(tmp_path, monkeypatch):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.mp3", SOUND, "libmp3lame")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        entry = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        playlists = {
            "a.m3u8": entry.format(f"http://127.0.0.1:{server.server_port}/other.mp3"),
            "b.m3u8": entry.format("other.mp3"),
            "c.wav": "ffconcat version 1.0\nfile other.mp3\n",
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(runtime.InputError):
                read(name)
        server.shutdown()
    assert not asked


def test_a_long_recording_is_never_whole_in_memory():
    def peak(minutes):
        data = io.BytesIO(wav_bytes(np.tile(SOUND, 40 * minutes)))
        tracemalloc.start()
        Spectrogram(data, TRANSFORM).close()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(12) < 1.1 * peak(4)


def test_silence_hiss_and_hum_are_steady_and_speech_is_not():
    rng, spoken = np.random.default_rng(0), read(BUILT_IN_SPEECH[1])
    hiss = rng.normal(size=30 * RATE)
    hum = np.sin(np.arange(len(hiss)) * 2 * np.pi * 50 / RATE) / 50 + hiss / 1000

    def steady(samples):
        return is_steady(Spectrogram(samples, TRANSFORM), range(3000))

    assert all(map(steady, [0 * hiss, 0 * hiss[:99], hiss / 1e4, hiss[: 2 * RATE] / 10, hum]))
    drowned = hiss * spoken.std() + np.pad(spoken, (0, len(hiss) - len(spoken)))
    assert not any(map(steady, [spoken, spoken / 1000, spoken[8000:12000], drowned]))
