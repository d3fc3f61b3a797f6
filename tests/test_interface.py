"""What the runtime takes, and how it answers what it cannot take."""

import json
import os
import subprocess
import sys
from functools import partial

import msgspec
import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import runtime
from runtime.backends.resources import cpu_quota
from runtime.bundle.folder import Bundle
from runtime.commands.flags import TEXT_FLAGS
from runtime.core import limits
from runtime.core.options import OPTION_NAMES, Options
from runtime.text.streaming import TextStream
from runtime.text.tokenizer import Tokenizer
from tests.support import eager
from tests.support.files import copy_of, edit_json, tercet

pytestmark = pytest.mark.usefixtures("speculating")

SHORT = {"max_new_tokens": 6}


def test_one_input_gives_one_result_and_a_list_a_list(tiny):
    model = tiny("t5-v1.1").model
    texts = model.generate(["a b", "the road"], **SHORT)
    assert [model.generate("a b", **SHORT), *model.generate(("the road",), **SHORT)] == texts
    assert model.generate(iter(["road"]), template="the {}", **SHORT) == texts[1:]
    assert model.generate("{}", template="{x} {}", **SHORT) == model.generate("{x} {}", **SHORT)
    assert model.generate([]) == model.search([]) == model.score([], []) == []
    several = model.generate("a b", num_beams=2, num_return_sequences=2, **SHORT)
    assert several == [
        x.text for x in model.search("a b", num_beams=2, num_return_sequences=2, **SHORT)
    ]


def test_scores_of_text_are_eager_modes(tiny):
    for kind in ("t5", "bart", "gpt2"):
        subject = tiny(kind)
        ids = subject.tokenizer("the road")["input_ids"]
        labels = subject.tokenizer(text_target=" is long")["input_ids"]
        assert subject.model.score("the road", " is long") == pytest.approx(
            eager.log_probs(subject.eager, ids, labels), abs=1e-4
        )
    assert subject.model.score(["a"], [[]]) == [[]]


@pytest.mark.parametrize("as_array", [list, np.array, torch.tensor])
def test_padded_ids_need_their_mask(tiny, as_array):
    model = tiny("t5").model
    padded, mask = as_array([[5, 6, 1, 0], [0, 0, 7, 1]]), as_array([[1, 1, 1, 0], [0, 0, 1, 1]])
    assert model.generate(padded, attention_mask=mask, **SHORT) == model.generate(
        [[5, 6, 1], [7, 1]], **SHORT
    )
    with pytest.raises(runtime.InputError, match=r"Input 0.*attention_mask"):
        model.search(padded)


def test_over_long_input_is_an_error_unless_truncated(tiny):
    subject, text = tiny("bart"), "the road " * 900
    with pytest.raises(runtime.InputError, match=r"limit of 600.*truncate=True"):
        subject.model.generate(text)
    for limit in (None, 20):
        (best,) = subject.model.search(text, truncate=True, max_input_tokens=limit, **SHORT)
        ids = subject.tokenizer(text, truncation=True, max_length=limit or 600)["input_ids"]
        assert (best.token_ids, best.truncated) == (eager.tokens(subject.eager, ids, **SHORT), True)
    with pytest.raises(runtime.InputError, match="limit of 4,096"):
        tiny("t5").model.generate([5] * 4097)


def test_output_runs_past_20_tokens_and_a_cut_is_reported(tiny):
    with pytest.warns(runtime.TercetWarning, match="default length limit"):
        tiny("t5").model.generate("a", suppress_tokens=[1])
    (best,) = tiny("t5").model.search("a", suppress_tokens=[1])
    assert (len(best.token_ids), best.finish_reason) == (limits.DEFAULT_NEW_TOKENS, "length")
    with pytest.warns(runtime.TercetWarning, match="last position"):
        list(tiny("gpt2").model.stream([5] * 590, max_new_tokens=50, suppress_tokens=[2]))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"typical_p": 0.5}, "does not support the option typical_p"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 10**6}, "<= 64"),
        ({"max_new_tokens": 10**9}, "<= 65536"),
        ({"max_new_tokens": "5"}, "max_new_tokens"),
        ({"max_input_tokens": 10**6}, "at most 16,384"),
        ({"top_p": 1.5}, "top_p"),
        ({"do_sample": True, "temperature": 0}, "temperature above 0"),
        ({"num_return_sequences": 2}, "num_beams"),
        ({"template": "no place"}, "{}"),
        ({"bad_words_ids": [[9999]]}, "outside the vocabulary"),
        ({"target_lang": "de"}, "no language codes"),
        ({"chat": True}, "no chat template"),
        ({"logits_processor": lambda ids, scores: None}, "must return scores"),
    ],
)
def test_a_bad_option_is_named(tiny, options, named):
    with pytest.raises(runtime.OptionError, match=named):
        tiny("t5").model.generate("a", **options)


def test_use_cache_and_generation_config_are_taken_as_transformers_takes_them(tiny):
    subject = tiny("bart")
    config = transformers.GenerationConfig(num_beams=3, max_new_tokens=9, no_repeat_ngram_size=2)
    for more in ({}, {"max_new_tokens": 4}, {"use_cache": False}):
        subject.assert_matches([subject.ids(6)], generation_config=config, **more)
    with pytest.raises(runtime.OptionError, match="GenerationConfig"):
        subject.model.generate("a", generation_config="greedy")


def test_an_option_with_no_effect_is_pointed_out(tiny):
    with pytest.warns(runtime.TercetWarning, match="temperature will have no effect"):
        tiny("t5").model.generate("a", temperature=0.5, **SHORT)


@pytest.mark.parametrize(
    "inputs",
    [
        None,
        5,
        b"a",
        {"role": "user"},
        ["a", None],
        [1.5],
        [[-1]],
        [[10**30]],
        [[]],
        [{"text": "a"}],
    ],
)
def test_a_bad_input_is_an_input_error(tiny, inputs):
    with pytest.raises(runtime.InputError):
        tiny("t5").model.generate(inputs)


ODD_TEXT = st.lists(
    st.text(st.characters(exclude_categories=()))
    | st.sampled_from(["</s>", "<s>", "<pad>", "<extra_id_0>", ">>", "<<", "\0", " ", "{}"])
).map("".join)


@pytest.mark.parametrize("kind", ["t5", "byt5", "marian", "llama", "gpt2"])
@settings(max_examples=40)
@given(text=ODD_TEXT, truncate=st.booleans())
@example(text="", truncate=False)
@example(text="   ", truncate=False)
@example(text="a\ud800", truncate=False)
def test_odd_text_gives_transformers_ids_or_a_clear_error(tiny, kind, text, truncate):
    subject = tiny(kind)
    try:
        (request,) = subject.model.processor.requests([text], {})
    except runtime.InputError:
        assert len(text.encode(errors="replace")) > 250 or any(
            "\ud800" <= x <= "\udfff" for x in text
        )
        return
    assert (request.source or request.prompt) == (subject.tokenizer(text)["input_ids"] or [0])
    assert isinstance(subject.model.generate(text, truncate=truncate, max_new_tokens=2), str)


@pytest.mark.parametrize("text", ["a" * 10**7, "the road " * 10**6, " " * 10**7])
def test_ten_megabytes_of_text(tiny, text):
    model = tiny("t5").model
    with pytest.raises(runtime.InputError, match="characters"):
        model.generate(text)
    assert model.search(text, truncate=True, max_input_tokens=64, **SHORT)[0].truncated


@pytest.mark.parametrize("kind", ["marian", "gpt2"])
def test_a_long_text_is_never_tokenized_whole(tiny, monkeypatch, kind):
    subject, text, sizes = tiny(kind), "the road " * 200_000, []
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *x, **k: sizes.append(len(x[1])) or encode(*x, **k)
    )
    calls = [
        lambda: subject.model.generate(text),
        lambda: subject.model.generate("a", target_prefix=text),
        lambda: subject.model.score("a", text),
    ]
    for options in ({}, {"truncate": True}) if kind == "gpt2" else ():
        calls.append(
            partial(subject.model.generate, [{"role": "user", "content": text}], **options)
        )
    for call in calls:
        with pytest.raises(runtime.InputError, match=r"far over|cannot be cut"):
            call()
    (request,) = subject.model.processor.requests(
        [text], {"truncate": True, "max_input_tokens": 300}
    )
    subject.model.processor.requests([text], {"truncate": True, "template": "{} Answer:"})
    assert sum(sizes) < len(text) / 10
    expected = subject.tokenizer(text[:20_000], truncation=True, max_length=300).input_ids
    assert (request.source or request.prompt) == expected


@pytest.mark.parametrize(
    "text", ["the road " * 1500, "a" + " " * 9000 + "b", "\U00020000" * 9000], ids=len
)
def test_a_text_that_just_fits_is_not_refused(tiny, text):
    subject = tiny("t5")
    ids = subject.tokenizer(text).input_ids
    (request,) = subject.model.processor.requests([text], {"max_input_tokens": len(ids)})
    assert request.source == ids


def test_search_each_takes_one_text_and_options_for_each_input(tiny):
    model, texts = tiny("t5").model, ["the road", "road " * 9000, "a"]
    (alone,) = model.search_each(texts[0], **SHORT)
    assert alone.text == model.generate(texts[0], **SHORT)
    first, failed, last = model.search_each(texts, target_prefix=["the", "a", "road"], **SHORT)
    expected = model.search(texts[::2], target_prefix=["the", "road"], **SHORT)
    assert [x[0].token_ids for x in (first, last)] == [x[0].token_ids for x in expected]
    assert isinstance(failed, runtime.InputError)


@pytest.mark.parametrize("inputs", [["Hello"], []])
def test_a_closed_standard_output(tiny, tmp_path, inputs):
    command = [sys.executable, "-m", "runtime", "generate", tiny("gpt2").bundle, *inputs]
    run = partial(subprocess.run, input=b"Hello\n", stderr=subprocess.PIPE)
    command += ["--max-new-tokens", "2"]
    reader, writer = os.pipe()
    os.close(reader)
    piped = run(command, stdout=writer)
    os.close(writer)
    assert (piped.returncode, b"Error" in piped.stderr) == (141, False)
    closed = run(command, preexec_fn=lambda: os.close(1))
    assert (closed.returncode, closed.stderr) == (2, b"error: Standard output is closed.\n")
    if not inputs:
        to_file = run([*command, "--output", tmp_path / "out.txt"], preexec_fn=lambda: os.close(1))
        assert (to_file.returncode, (tmp_path / "out.txt").read_bytes().count(b"\n")) == (0, 1)


@pytest.mark.parametrize("kind", ["t5", "byt5", "marian", "llama", "gpt2"])
@given(data=st.data())
def test_streamed_pieces_add_up_to_the_text(tiny, kind, data):
    subject = tiny(kind)
    spec = subject.model.processor.tokenizer.spec
    tokenizer = Tokenizer(spec, subject.model.bundle.file)
    tokenizer.spec = msgspec.structs.replace(spec, tidy_spaces=data.draw(st.booleans()))
    words = st.sampled_from([" .", " n't", " ' ", " 's", "火星", "🙂", " the", " "]).map(
        tokenizer.encode
    )
    anything = st.integers(0, subject.eager.config.vocab_size + 2).map(lambda token: [token])
    ids = [token for part in data.draw(st.lists(words | anything, max_size=20)) for token in part]
    options = Options(skip_special_tokens=data.draw(st.sampled_from([None, True, False])))
    stream = TextStream(tokenizer, [], options)
    pieces = [*map(stream.push, ids), stream.finish()]
    assert "".join(pieces) == tokenizer.decode(ids, options=options)


@pytest.mark.parametrize("kind", ["byt5", "llama", "gpt2"])
def test_a_character_of_several_tokens_streams_whole(tiny, kind):
    model, text = tiny(kind).model, "go 怎么登上火星 🙂 now"
    assert len(model.processor.tokenizer.encode("火")) >= 3
    end = tiny(kind).tokenizer.eos_token_id
    pieces = list(model.stream("a", target_prefix=text, max_new_tokens=1, forced_eos_token_id=end))
    assert "".join(pieces).strip() == text
    assert len(pieces) > 3


def test_beams_cannot_stream(tiny):
    with pytest.raises(runtime.OptionError, match="num_beams=1"):
        tiny("t5").model.stream("a", num_beams=2)


def link_outside(bundle):
    (bundle / "weights.bin").rename(bundle.parent / "weights.bin")
    (bundle / "weights.bin").symlink_to(bundle.parent / "weights.bin")


def name_outside(folder):
    bundle = Bundle.open(folder)
    bundle.manifest.files["../secret"] = bundle.manifest.files["weights.bin"]
    bundle.save()


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda x: edit_json(x / "tercet.json", format_version=99, network=None), "Upgrade Tercet"),
        (lambda x: (x / "tercet.json").write_text("{"), "tercet.json"),
        (lambda x: (x / "tercet.json").unlink(), "not a bundle"),
        (lambda x: (x / "encoder.onnx").unlink(), "encoder.onnx is missing"),
        (lambda x: os.truncate(x / "weights.bin", 100), "weights.bin has 100 bytes"),
        (
            lambda x: (x / "weights.bin").write_bytes((x / "weights.bin").read_bytes()[::-1]),
            "weights.bin was altered",
        ),
        (
            lambda x: edit_json(x / "tercet.json", generation={"eos_token_id": 7}),
            "tercet.json was altered",
        ),
        (link_outside, "points outside"),
        (name_outside, "points outside"),
    ],
)
def test_a_damaged_bundle_is_refused_by_name(tiny, tmp_path, damage, named):
    bundle = copy_of(tiny("t5").bundle, tmp_path)
    damage(bundle)
    with pytest.raises(runtime.BundleError, match=named):
        runtime.load(bundle)
    assert tercet("generate", bundle, "a").status == tercet("inspect", bundle).status == 2


def test_a_checkpoint_or_a_wrong_path_is_not_a_bundle(tiny, tmp_path):
    for path, named in (
        (tiny("t5").source, "tercet convert auto"),
        (tmp_path / "no", "does not exist"),
    ):
        with pytest.raises(runtime.BundleError, match=named):
            runtime.generate(path, "a")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 300)
    | st.floats(allow_nan=False)
    | st.text(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_manifest_gives_the_right_text_or_a_clear_error(tiny, tmp_path_factory, data):
    subject = tiny("t5")
    bundle = copy_of(subject.bundle, tmp_path_factory.mktemp("damaged"))
    parent = manifest = json.loads((bundle / "tercet.json").read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.booleans())):
            break
        parent = parent[key]
    parent[key] = data.draw(JSON)
    (bundle / "tercet.json").write_text(json.dumps(manifest))
    try:
        text = runtime.load(bundle, threads=1).generate("the road", **SHORT)
    except runtime.TercetError:
        return
    assert text == subject.model.generate("the road", **SHORT)


def test_a_manifest_resaved_by_an_editor_still_opens(tiny, tmp_path):
    bundle = copy_of(tiny("t5").bundle, tmp_path)
    text = json.dumps(json.loads((bundle / "tercet.json").read_text()), indent=4, sort_keys=True)
    (bundle / "tercet.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert runtime.generate(bundle, "a", **SHORT) == tiny("t5").model.generate("a", **SHORT)


def test_every_option_has_a_flag_that_works(tiny):
    assert set(OPTION_NAMES) - set(TEXT_FLAGS) == {"logits_processor"}
    subject = tiny("bart")
    flags = "--num-beams 3 --early-stopping never --bad-words-ids [[5],[6,7]]"
    flags += " --eos-token-id [2,9] --forced-bos-token-id null"
    options = {
        "num_beams": 3,
        "early_stopping": "never",
        "bad_words_ids": [[5], [6, 7]],
        "eos_token_id": [2, 9],
    }
    outcome = tercet(
        "generate",
        subject.bundle,
        "a",
        "b",
        *flags.split(),
        "--max-new-tokens",
        6,
        "--no-add-special-tokens",
    )
    expected = subject.model.generate(["a", "b"], add_special_tokens=False, **options, **SHORT)
    assert outcome.out == "".join(f"{text}\n" for text in expected)
    misspelt = tercet("generate", subject.bundle, "a", "--num-beam", 3)
    assert (misspelt.status, "--num-beams" in misspelt.err) == (2, True)
    chat = tercet("generate", tiny("qwen3").bundle, "Hi", "--chat", "--max-new-tokens", 6).out
    assert chat == tiny("qwen3").model.generate([{"role": "user", "content": "Hi"}], **SHORT) + "\n"


def test_bench_reports_a_bundles_speed(tiny):
    figures = json.loads(tercet("bench", tiny("t5").bundle, "--json", "--max-new-tokens", 3).out)
    assert figures["device"] == "cpu"
    assert figures["bulk_tokens_per_second"] > 0


def test_the_runtime_needs_no_torch_no_locale_and_no_writable_bundle(tiny):
    subject = tiny("llama")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "convert", "onnx"]))
def refuse_writing(event, arguments):
    if event == "open" and sys.argv[2] in str(arguments[0]) and arguments[2] & 3:
        raise PermissionError(arguments[0])
sys.addaudithook(refuse_writing)
from runtime.cli import main
main()
"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = [
        "generate",
        subject.bundle,
        "火星",
        "--max-new-tokens",
        "6",
        "--target-prefix",
        "é",
    ]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment)
    assert printed.decode() == subject.model.generate("火星", target_prefix="é", **SHORT) + "\n"


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_a_containers_cpu_limit_is_read(tmp_path, files, cpus):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert cpu_quota(tmp_path) == cpus
