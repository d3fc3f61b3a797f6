"""Tiny random Whispers with windows of 2 seconds, audio for them, and transformers' transcripts."""

import io
import json
import wave

import av
import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES as NAMES
from transformers.models.whisper.tokenization_whisper import _collate_word_timestamps

from tests.support import models, tokenizers

RATE = 16_000
WINDOW_SECONDS = 2
LANGUAGES = ("de", "en", "zh")
UNFILTERED = {
    "temperature": 0.0,
    "compression_ratio_threshold": None,
    "logprob_threshold": None,
    "no_speech_threshold": None,
}

_TASKS = ("translate", "transcribe")
_CONTROLS = ("endoftext", "startoftranscript", *LANGUAGES, *_TASKS)
_CONTROLS += ("startoflm", "startofprev", "nospeech", "notimestamps")
_SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 48,
    "max_source_positions": 50 * WINDOW_SECONDS,
    "max_target_positions": 64,
}
KINDS = {
    "whisper": {},
    "whisper-en": {"is_multilingual": False},
    "whisper-turbo": {"num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
}


def build(kind, folder, seed=0, **changes):
    """A model and its tokenizer. Only the tokenizer and the feature extractor are saved."""
    settings = _SIZES | KINDS[kind] | changes
    is_multilingual = settings.pop("is_multilingual", True)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(folder)
    tokenizer.save_pretrained(folder)
    token = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in _CONTROLS}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], token["endoftext"])
    ids["decoder_start_token_id"] = token["startoftranscript"]
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), begin_suppress_tokens=None, **ids, **settings
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, attn_implementation="eager")
    models.randomise(model, seed)
    with torch.no_grad():  # or the front end drowns out the positions
        for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
            convolution.weight *= 0.5
    steering = {
        "lang_to_id": {f"<|{code}|>": token[code] for code in LANGUAGES},
        "task_to_id": {task: token[task] for task in _TASKS},
        "forced_decoder_ids": [[1, None], [2, token["transcribe"]]],
    }
    model.generation_config = transformers.GenerationConfig(
        **ids,
        **(steering if is_multilingual else {}),
        is_multilingual=is_multilingual,
        max_length=config.max_target_positions,
        suppress_tokens=[5, 6, *(token[x] for x in _CONTROLS[1:-1])],
        begin_suppress_tokens=[7, token["endoftext"]],
        no_timestamps_token_id=token["notimestamps"],
        prev_sot_token_id=token["startofprev"],
        max_initial_timestamp_index=10,
        alignment_heads=[[0, 3], [config.decoder_layers - 1, 1], [config.decoder_layers - 1, 2]],
    )
    extractor_for(model).save_pretrained(folder)
    return model, tokenizer


def untimed(model):
    """Options for no timestamps. Unlike a trained model, a random one would still write them."""
    settings = model.generation_config
    times = range(settings.no_timestamps_token_id, model.config.vocab_size)
    return {"return_timestamps": False, "suppress_tokens": [*settings.suppress_tokens, *times]}


def _tokenizer(folder):
    trained = json.loads(tokenizers.byte_level(folder, size=500).backend_tokenizer.to_str())[
        "model"
    ]
    vocabulary = {piece: index for index, piece in enumerate(list(trained["vocab"])[4:])}
    vocabulary["<|endoftext|>"] = len(vocabulary)
    tokenizer = transformers.WhisperTokenizer(vocabulary, [*map(tuple, trained["merges"])])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{x}|>" for x in _CONTROLS[1:]]})
    tokenizer.add_tokens([f"<|{at / 50:.2f}|>" for at in range(50 * WINDOW_SECONDS + 1)])
    tokenizer.set_prefix_tokens()
    return tokenizer


def extractor_for(model):
    config = model.config
    seconds = config.max_source_positions // 50
    return transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)


def noise(seconds, seed=0):
    """Bursts of tones in noise, rounded so that a 16-bit file holds them exactly."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pitch, level = (np.repeat(rng.random(count // 1600 + 1), 1600)[:count] for _ in range(2))
    tones = np.sin(np.cumsum(pitch * 1.5)) * level**2 / 2
    return (np.round((tones + rng.normal(0, 0.01, count)) * 2**15) / 2**15).astype(np.float32)


def wav_bytes(samples, rate=RATE):
    """By the standard library. `samples` is [frames] or [frames, channels]."""
    data = io.BytesIO()
    with wave.open(data, "wb") as file:
        file.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 2**15).astype("<i2").tobytes())
    return data.getvalue()


def encode(path, samples, codec, rate=RATE, layout="mono", delay=0, video=False):
    """Save 16 kHz samples in any format. With `delay`, they start that many seconds late."""
    with av.open(str(path), "w") as file:
        pictures = file.add_stream("mpeg4", rate=5, width=32, height=32) if video else None
        stream = None if samples is None else file.add_stream(codec, rate=rate, layout=layout)
        for index in range(5 * video):
            picture = av.VideoFrame(32, 32, "yuv420p")
            picture.pts = index
            file.mux(pictures.encode(picture))
        if pictures:
            file.mux(pictures.encode())
        if stream:
            channels = np.repeat(samples, stream.layout.nb_channels)[None]
            frame = av.AudioFrame.from_ndarray(channels, "flt", layout)
            frame.sample_rate, frame.pts = RATE, round(delay * RATE)
            file.mux([*stream.encode(frame), *stream.encode()])
    return path


def transcribe(model, samples, tokenizer=None, prompt=None, **options):
    """transformers' segments, each with its `tokens`, `start` and `end`."""
    extractor = extractor_for(model)
    padding = "longest" if len(samples) > extractor.n_samples else "max_length"
    inputs = extractor(
        samples,
        sampling_rate=RATE,
        truncation=False,
        padding=padding,
        return_attention_mask=True,
        return_tensors="pt",
    )
    if prompt is not None:
        options["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    options = {"return_timestamps": True, "temperature": 0.0} | options
    return model.generate(**inputs, return_segments=True, **options)["segments"][0]


def words(model, tokenizer, samples, language, **options):
    """(text, start, end) for each word, timed and grouped as transformers' pipeline does it."""
    found, end = [], model.generation_config.eos_token_id
    for segment in transcribe(
        model, samples, language=language, return_token_timestamps=True, **options
    ):
        ids, times = segment["tokens"].tolist(), segment["token_timestamps"].tolist()
        places = [at for at, token in enumerate(ids) if token < end]
        spans = [np.minimum(times[at - 1 : at + 1], len(samples) / RATE) for at in places]
        spoken = [ids[at] for at in places]
        grouped = _collate_word_timestamps(tokenizer, spoken, spans, NAMES[language], False)
        found += [(x["text"].strip(), *x["timestamp"]) for x in grouped if x["text"].strip()]
    return found


def word_rows(transcript):
    return [(x.text, x.start, x.end) for segment in transcript.segments for x in segment.words]


def assert_words_match(subject, model, samples, **options):
    found = word_rows(model.transcribe(samples, word_timestamps=True, **UNFILTERED, **options))
    expected = words(subject.eager, subject.tokenizer, samples, **options)
    assert len(found) > 3
    assert [row[0] for row in found] == [row[0] for row in expected]
    errors = np.abs(np.subtract([row[1:] for row in found], [row[1:] for row in expected]))
    assert (errors < 0.011).mean() > 0.95


def token_ids(transcript):
    return [segment.token_ids for segment in transcript.segments]


def assert_matches(subject, recordings, model=None, **options):
    """Together, the recordings get the segments that transformers gives each alone."""
    found = (model or subject.model).transcribe(recordings, **(UNFILTERED | options))
    for samples, transcript in zip(recordings, found, strict=True):
        expected = transcribe(subject.eager, samples, subject.tokenizer, **options)
        assert token_ids(transcript) == [x["tokens"].tolist() for x in expected]
        times = [[float(x["start"]), float(x["end"])] for x in expected]
        ours = [[x.start, x.end] for x in transcript.segments]
        np.testing.assert_allclose(ours, np.minimum(times, len(samples) / RATE), atol=0.021)
    return found
