"""Whisper's transcripts against transformers', on tiny models with windows of 2 seconds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers.models.whisper import generation_whisper

import runtime
from runtime.backends.fast.encoder import Encoder
from runtime.scheduler.loop import Loop
from runtime.tasks.transcription import alignment, window
from tests.support import speech
from tests.support.emulated_gpu import EmulatedGpu, load_on
from tests.support.speech import (
    UNFILTERED,
    assert_matches,
    assert_words_match,
    noise,
    token_ids,
    untimed,
    word_rows,
)
from tests.support.spies import count_calls, wait_until

pytestmark = pytest.mark.usefixtures("speculating")

SHORT, LONG = noise(1.3), noise(5.1, seed=1)
LAYOUTS = [{}, {"layout": "standard"}, {"format": "torchscript"}]
QUICK = {"temperature": [0, 1], "max_new_tokens": 10}  # a random model fails every threshold
LENIENT = {"max_kl": 100, "min_agreement": 0}


@pytest.fixture
def whisper(tiny):
    return tiny("whisper")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_layout_gives_transformers_segments_and_words(tiny, layout):
    subject = tiny("whisper", **layout)
    found = assert_matches(subject, [SHORT, LONG])
    assert found[1].segments[-1].start > speech.WINDOW_SECONDS
    assert_matches(subject, [SHORT, LONG], num_beams=3, prompt="The ferry")
    assert_words_match(subject, subject.model, LONG, language="en")


@pytest.mark.parametrize("kind", ["whisper-en", "whisper-turbo"])
def test_english_only_and_turbo_models_match(tiny, kind):
    assert_matches(tiny(kind), [SHORT, LONG])


@settings(max_examples=12, phases=[Phase.generate])
@given(
    seconds=st.sampled_from([0.01, 2, 2.005, 3.3, 6]),
    seed=st.integers(0, 99),
    options=st.fixed_dictionaries(
        {},
        optional={
            "language": st.sampled_from(["de", "Chinese", "<|en|>"]),
            "task": st.just("translate"),
            "prompt": st.just("Prices rose by 3.4 percent"),
            "condition_on_prev_tokens": st.just(True),
            "num_beams": st.just(2),
            "repetition_penalty": st.just(1.5),
            "no_repeat_ngram_size": st.just(2),
            "max_new_tokens": st.sampled_from([4, 15]),
        },
    ),
)
def test_any_options_give_transformers_segments(tiny, seconds, seed, options):
    assert_matches(tiny("whisper"), [noise(seconds, seed)], **options)


def test_a_clip_without_timestamps_matches_and_a_long_recording_is_cut(whisper):
    options = untimed(whisper.eager)
    assert_matches(whisper, [SHORT], **options)
    segments = whisper.model.transcribe(LONG, **UNFILTERED, **options).segments
    assert [0, *(x.end for x in segments)] == [*(x.start for x in segments), 5.1]


@pytest.mark.parametrize("options", [{"language": "zh"}, {"language": "de", "num_beams": 2}])
def test_words_match_in_unspaced_languages_and_with_beams(whisper, options):
    assert_words_match(whisper, whisper.model, noise(1.9, seed=5), **options)


@given(st.integers(1, 12), st.integers(1, 30), st.integers(0, 999))
def test_the_warping_and_the_filter_are_transformers(tokens, frames, seed):
    costs = np.random.default_rng(seed).normal(size=(tokens, frames))
    rows, columns = generation_whisper._dynamic_time_warping(costs)
    assert alignment._cheapest_path(costs) == columns[np.diff(rows, prepend=-1) > 0].tolist()
    filtered = generation_whisper._median_filter(torch.from_numpy(costs)[None], 7)[0]
    np.testing.assert_array_equal(alignment._median_filter(costs, 7), filtered)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_thresholds_drop_the_windows_that_transformers_drops(whisper, monkeypatch, beams):
    """Each threshold is put in the middle of what the windows score, so that it decides."""
    audio, options = noise(13, seed=3), {"num_beams": beams, "max_new_tokens": 10}
    kept = token_ids(whisper.model.transcribe(audio, **UNFILTERED, **options))
    measured = []
    mixin = generation_whisper.WhisperGenerationMixin
    mean, decide = mixin._retrieve_avg_logprobs, mixin._need_fallback

    def noted(model, tokens, outputs, index, processors, *rest):
        measured.append((mean(outputs[0]["scores"], tokens, 0), processors[0].no_speech_prob[0]))
        return decide(model, tokens, outputs, index, processors, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(mixin, "_need_fallback", noted)
        speech.transcribe(
            whisper.eager, audio, logprob_threshold=-99, no_speech_threshold=1, **options
        )
    log_prob, no_speech = (float(x) * 1.001 for x in np.median(measured, axis=0))
    for limits in ((log_prob, 0), (0, no_speech)):
        own = dict(zip(["logprob_threshold", "no_speech_threshold"], limits, strict=True))
        (found,) = assert_matches(whisper, [audio], **options, **own)
        assert [] != token_ids(found) != kept


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_a_poor_window_is_sampled_again_without_encoding_it_again(tiny, monkeypatch, layout):
    subject = tiny("whisper", **layout)
    model, options = subject.model, UNFILTERED | untimed(subject.eager) | QUICK
    options |= {"temperature": [0, 0.5, 1], "prompt": "a"}
    first = model.transcribe(SHORT, **options)
    searches = count_calls(monkeypatch, window.GreedySearch, "result", lambda x: x.request.options)
    encodings = count_calls(monkeypatch, Encoder, "_call_encoder")
    for strict in ({"logprob_threshold": 0}, {"compression_ratio_threshold": 0.01}):
        searches.clear()
        encodings.clear()
        last = model.transcribe(SHORT, **options | strict)
        assert [x.do_sample * x.temperature for x in searches] == [0, 0.5, 1]
        assert len(encodings) == (not layout)
        assert token_ids(last) != token_ids(first)
        assert last == model.transcribe(SHORT, **options | {"temperature": 1, "seed": 2})


@given(st.lists(st.integers(0, 9), min_size=1), st.sampled_from([255, 256, 51865, 65536]))
def test_the_compression_ratio_is_transformers(tokens, size):
    theirs = generation_whisper.WhisperGenerationMixin._retrieve_compression_ratio
    assert window.compression_ratio(tokens, size) == theirs(torch.tensor(tokens), size)


def test_batched_mode_cuts_at_pauses_and_decodes_the_parts_together(whisper, monkeypatch):
    pause = np.zeros(round(0.32 * speech.RATE), np.float32)
    audio = np.concatenate([x for seed in range(4) for x in (noise(1.48, seed), pause)])
    sizes = count_calls(monkeypatch, Loop, "_step", lambda _, tasks: len(tasks))
    options = UNFILTERED | {"batched": True, "language": "en"}
    found = whisper.model.transcribe(audio, **options)
    assert max(sizes) == 4
    assert found == whisper.model.transcribe(audio, batch_size=1, **options)
    whole = whisper.model.transcribe(audio, return_timestamps=False, max_new_tokens=1, **options)
    assert [x.start for x in whole.segments] == pytest.approx([0, 1.64, 3.44, 5.24], abs=0.02)


def test_concurrent_calls_share_steps_and_get_their_own_answers(whisper, monkeypatch):
    recordings = [noise(3 + seed, seed) for seed in range(4)]
    alone = [whisper.model.transcribe(x, **QUICK) for x in recordings]
    sizes = count_calls(monkeypatch, Loop, "_step", lambda _, tasks: len(tasks))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: whisper.model.transcribe(x, **QUICK), recordings)) == alone
    assert max(sizes) > 1


def test_segments_come_as_they_are_ready_and_closing_stops_the_work(whisper, monkeypatch):
    model, audio = whisper.model, noise(12)
    assert list(model.stream_segments(audio, **QUICK)) == model.transcribe(audio, **QUICK).segments
    encodings = count_calls(monkeypatch, Encoder, "_call_encoder")
    stream = model.stream_segments(audio, **UNFILTERED)
    next(stream)
    stream.close()
    wait_until(lambda: model.scheduler.is_idle)
    assert 1 <= len(encodings) <= 2


def test_a_small_budget_changes_nothing(whisper):
    recordings, options = [noise(2.5, seed) for seed in range(5)], QUICK | {"word_timestamps": True}
    expected = whisper.model.transcribe(recordings, num_beams=4, **options)
    with runtime.load(whisper.bundle, "cpu", 1, cache_bytes=1_700_000) as model:
        assert model.transcribe(recordings, num_beams=4, **options) == expected


def test_cuda_graphs_under_replay_give_transformers_segments_and_words(whisper):
    gpu = EmulatedGpu()
    model = load_on(gpu, whisper.bundle)
    assert_matches(whisper, [SHORT, LONG], model, num_beams=2)
    assert_words_match(whisper, model, LONG, language="en")
    assert gpu.replays > gpu.captures > 0


@pytest.mark.parametrize(
    "chosen",
    [
        {"precision": "fp16"},
        {"precision": "int8", "kv_cache": "int8", "min_agreement": 0.8},
        {"precision": "int4", **LENIENT},
        {"format": "torchscript", "precision": "bf16", "min_agreement": 0.8},
    ],
    ids=str,
)
def test_lower_precisions_pass_their_gate_and_time_words_alike(tiny, whisper, chosen):
    subject = tiny("whisper", **chosen)
    assert len(subject.report.samples) == 2

    def attention(model):
        plan = window.Plan.of(model.processor, {})
        request = plan.inputs.request(np.eye(80, 200, dtype=np.float32), [3], plan.attempts[0])
        batch = model.scheduler.backend.open()
        batch.admit([request])
        batch.step({request: request.tree.chain([3])})
        return batch.align(request, list(range(3, 20))).ravel()

    assert np.corrcoef(attention(subject.model), attention(whisper.model))[0, 1] > 0.9


def test_an_int8_transcript_does_not_depend_on_its_batch(tiny):
    model = tiny("whisper", precision="int8", kv_cache="int8", min_agreement=0.8).model
    recordings, options = [noise(3, seed) for seed in range(3)], QUICK | {"word_timestamps": True}
    assert model.transcribe(recordings, **options) == [
        model.transcribe(x, **options) for x in recordings
    ]


@pytest.mark.parametrize("beams", [1, 2])
def test_an_ensemble_decodes_by_its_members_mean_probabilities(tiny, beams):
    first, second = tiny("whisper"), tiny("whisper", seed=1)
    options = {"num_beams": beams, "prompt": "The", "max_new_tokens": 12, "use_cache": False}
    window_of = {}
    hook = first.eager.get_encoder().register_forward_pre_hook(
        lambda _, given, named: window_of.update(features=[*given, named.get("input_features")][0]),
        with_kwargs=True,
    )

    def mixed(_, __, named, output):
        ids = named["decoder_input_ids"]
        other = second.eager(window_of["features"].expand(len(ids), -1, -1), decoder_input_ids=ids)
        output.logits = ((output.logits.softmax(-1) + other.logits.softmax(-1)) / 2).log()

    with hook, first.eager.register_forward_hook(mixed, with_kwargs=True):
        expected = speech.transcribe(first.eager, LONG, first.tokenizer, **options)
    del options["use_cache"]
    both = runtime.Ensemble([first.model, second.model])
    found = both.transcribe(LONG, word_timestamps=True, **UNFILTERED, **options)
    assert token_ids(found) == [x["tokens"].tolist() for x in expected]
    assert token_ids(found) != token_ids(first.model.transcribe(LONG, **UNFILTERED, **options))
    assert word_rows(found)


@pytest.mark.parametrize(
    ("other", "method", "named"),
    [
        ("t5", "auto", "all read text, or all read audio"),
        ("whisper-turbo", "auto", "different spectrograms"),
        ("whisper", "union", "mean or product"),
    ],
)
def test_an_ensemble_that_cannot_work_is_refused(tiny, other, method, named):
    with pytest.raises(runtime.OptionError, match=named):
        runtime.Ensemble([tiny("whisper").model, tiny(other).model], method=method)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("whisper", {"language": "germen"}, "Did you mean 'german'"),
        ("whisper", {"language": ["de", "en"]}, "2 entries for 1"),
        ("whisper-en", {"language": "de"}, "only English"),
        ("whisper-en", {"task": "translate"}, "cannot translate"),
        ("whisper", {"task": "summarize"}, "Bad value for task"),
        ("whisper", {"temperature": []}, "Bad value for temperature"),
        ("whisper", {"prompt": "a b " * 50}, "over the 31 tokens"),
        ("whisper", {"prompt": "a <|de|>"}, "control token"),
        ("whisper", {"do_sample": True}, "an option of generate"),
        ("whisper", {"beams": 2}, "Did you mean 'num_beams'"),
        ("t5", {}, "reads text.*Call generate"),
    ],
)
def test_a_bad_option_is_named(tiny, kind, options, named):
    with pytest.raises(runtime.OptionError, match=named):
        tiny(kind).model.transcribe(SHORT, **options)


def test_text_calls_say_to_transcribe(whisper):
    model = whisper.model
    for call in (model.generate, model.search_each, model.stream, lambda x: model.score(x, x)):
        with pytest.raises(runtime.OptionError, match="Call transcribe"):
            call("Hello")
    assert model.languages == list(speech.LANGUAGES)
