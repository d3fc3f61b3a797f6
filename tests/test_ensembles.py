"""Ensembles against slow references."""

import collections

import pytest
import torch
import transformers

import runtime
from convert.pipeline import convert
from runtime.ensemble.vocabulary import Vocabulary
from tests.support import eager, slow_ensembles
from tests.support.files import tercet
from tests.support.slow_ensembles import Member
from tests.support.subject import Subject
from tests.test_precision import GATE

PROMPTS = ["The ferry leaves", "Prices rose by 3.4 percent", "def mean(values):\n"]
TEMPLATES = ["Question: {}", "{}\nAnswer:"]


def pair(subjects, method, weights=(2, 1), **more):
    slow = [
        Member(x.eager, x.tokenizer, *own)
        for x, *own in zip(subjects, weights, TEMPLATES, strict=True)
    ]
    return runtime.Ensemble(
        [x.model for x in subjects], weights, method, templates=TEMPLATES, **more
    ), slow


def tokens(model, inputs=PROMPTS, **options):
    return [best.token_ids for best, *_ in model.search(inputs, **options)]


@pytest.mark.parametrize("method", ["mean", "product"])
@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ("bart", "gpt2", {}),
        ("qwen3", "mbart", {"format": "torchscript"}),
        ("t5", "mt5", {"layout": "standard"}),
    ],
)
def test_one_vocabulary_greedy_stream_and_score(tiny, method, first, second, settings):
    ensemble, slow = pair([tiny(first), tiny(second, **settings)], method)
    for penalty in (1.0, 1.4):
        expected = [slow_ensembles.greedy(slow, method, prompt, 10, penalty) for prompt in PROMPTS]
        assert tokens(ensemble, max_new_tokens=10, repetition_penalty=penalty) == expected
    assert "".join(ensemble.stream(PROMPTS[0], max_new_tokens=10)) == ensemble.generate(
        PROMPTS[0], max_new_tokens=10
    )
    target = [9, 40, 7, 7, 100]
    wanted = [
        slow_ensembles.shared_log_probs(slow, method, PROMPTS[0], target[:i])[t].item()
        for i, t in enumerate(target)
    ]
    assert ensemble.score(PROMPTS[0], target) == pytest.approx(wanted, abs=2e-4)


@pytest.mark.parametrize("method", ["mean", "product"])
def test_one_vocabulary_beams_and_sampling(tiny, method):
    leader = tiny("bart")
    ensemble, slow = pair([leader, tiny("gpt2")], method)

    def by_the_maths(ids, _):
        rows = [
            slow_ensembles.shared_log_probs(slow, method, PROMPTS[0], row[1:].tolist())
            for row in ids
        ]
        return torch.stack(rows).float()

    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6}
    expected, _ = eager.generate(leader.eager, [5], logits_processor=[by_the_maths], **options)
    found = ensemble.search(PROMPTS[0], **options)
    assert [x.token_ids for x in found] == [row for row, _ in expected]
    assert [x.score for x in found] == pytest.approx([score for _, score in expected], abs=2e-4)
    best = slow_ensembles.shared_log_probs(slow, method, PROMPTS[0], []).topk(4)
    chances = dict(zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True))
    assert_draws(ensemble, chances, top_k=4)


def assert_draws(ensemble, chances, **options):
    """Of the first token."""
    counts = collections.Counter(
        drawn.token_ids[0]
        for seed in range(20)
        for drawn in ensemble.search(
            PROMPTS[0],
            do_sample=True,
            seed=seed,
            num_return_sequences=64,
            max_new_tokens=1,
            **options,
        )
    )
    assert set(counts) <= set(chances)
    assert {token: counts[token] / counts.total() for token in chances} == pytest.approx(
        chances, abs=0.05
    )


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ("gpt2", "llama", {}),
        ("llama", "qwen3", {}),
        ("bart", "llama", {"format": "torchscript"}),
        ("t5-v1.1", "gpt2", {}),
    ],
)
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_union_across_vocabularies(tiny, first, second, settings, penalty):
    ensemble, slow = pair([tiny(first), tiny(second, **settings)], "auto", (1, 1.5))
    assert ensemble.method == "union"
    expected = [slow_ensembles.greedy(slow, "union", prompt, 16, penalty) for prompt in PROMPTS]
    assert tokens(ensemble, max_new_tokens=16, repetition_penalty=penalty) == expected
    text = ensemble.generate(PROMPTS[0], max_new_tokens=16)
    assert "".join(ensemble.stream(PROMPTS[0], max_new_tokens=16)) == text


def test_union_samples_stops_and_bans(tiny):
    ensemble, slow = pair([tiny("gpt2"), tiny("llama")], "union", (1, 3))
    chances = collections.Counter()
    for spelling, chance in slow_ensembles.union_chances(slow, PROMPTS[0], []).items():
        chances[spelling[0]] += chance
    assert_draws(ensemble, chances)
    (whole,) = ensemble.search(PROMPTS[0], max_new_tokens=30)
    stop = next(whole.text[i : i + 2] for i in range(5, 99) if whole.text[i : i + 2].isascii())
    (stopped,) = ensemble.search(PROMPTS[0], max_new_tokens=30, stop_strings=stop)
    assert (stopped.finish_reason, stop in stopped.text) == ("stop", True)
    assert stopped.token_ids == whole.token_ids[: len(stopped.token_ids)]
    (banned,) = tokens(
        ensemble,
        PROMPTS[:1],
        max_new_tokens=30,
        suppress_tokens=whole.token_ids[::2],
        no_repeat_ngram_size=1,
    )
    assert not set(banned) & set(whole.token_ids[::2])
    assert len(set(banned)) == len(banned)


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [("gpt2", "llama", {}), ("llama", "bart", {"format": "torchscript"})],
)
@pytest.mark.parametrize("search", [{}, {"steps": 3, "learning_rate": 0.4}])
def test_deepen_gives_the_dense_methods_tokens(tiny, monkeypatch, first, second, settings, search):
    subjects = [tiny(first), tiny(second, **settings)]
    # A random model spreads its probability too evenly for a few rows to stand for it.
    monkeypatch.setattr("runtime.ensemble.deepen._EXACT_ROWS", 1000)
    ensemble, slow = pair(subjects, "deepen", (1, 1), **search)
    dense = slow_ensembles.DenseDeepen(slow, **search)
    found = tokens(ensemble, max_new_tokens=10)
    assert found == [slow_ensembles.greedy(slow, dense, prompt, 10) for prompt in PROMPTS]
    assert found != tokens(subjects[0].model, max_new_tokens=10, template=TEMPLATES[0])


def test_deepens_shortcut_mostly_agrees_even_on_random_models(tiny):
    ensemble, slow = pair([tiny("qwen2"), tiny("llama")], "deepen", (1, 1))
    dense = slow_ensembles.DenseDeepen(slow)
    outputs = zip(PROMPTS, tokens(ensemble, max_new_tokens=20), strict=True)
    same = [
        int(dense.logits(prompt, row[:i]).argmax()) == row[i]
        for prompt, row in outputs
        for i in range(len(row))
    ]
    assert sum(same) / len(same) >= 0.9


@pytest.mark.parametrize("method", ["mean", "product", "union"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "byt5", "marian", "llama", "gpt2"])
def test_a_model_with_itself_gives_its_own_output(tiny, kind, method):
    model = tiny(kind).model
    for options in ({}, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}):
        ensemble = runtime.Ensemble([model, model], method=method)
        assert tokens(ensemble, max_new_tokens=20, **options) == tokens(
            model, max_new_tokens=20, **options
        )


@pytest.mark.parametrize("text", [" the road\n\nnext", "road", "\n x", " 怎么登上火星 🙂", "é "])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "byt5"])
def test_text_passes_between_tokenizers_even_in_mid_character(tiny, kind, text):
    reader = tiny(kind).model.processor
    vocabulary = Vocabulary(reader.tokenizer, reader.network.vocab_size, [])
    for end in range(len(text.encode()) + 1):
        part = text.encode()[:end]
        assert vocabulary.text_of(vocabulary.retell(part, at_start=False)) == part


def test_each_member_reads_a_token_once(tiny, monkeypatch):
    from runtime.backends.fast.slots import Slots

    fed, append = [], Slots.append
    monkeypatch.setattr(
        Slots, "append", lambda slots, nodes: fed.extend(nodes) or append(slots, nodes)
    )
    ensemble = runtime.Ensemble([tiny("gpt2").model, tiny("llama").model])
    ensemble.generate("The ferry " * 30, max_new_tokens=40, min_new_tokens=40)
    prompts = sum(
        len(tiny(kind).tokenizer("The ferry " * 30)["input_ids"]) for kind in ("gpt2", "llama")
    )
    assert len(fed) < prompts + 40 * 6


def test_padding_rows_do_not_count_and_equal_sizes_prove_nothing(tiny, build):
    padded = Subject.converted(*build("qwen2", vocab_size=len(tiny("llama").tokenizer)))
    assert runtime.Ensemble([tiny("gpt2").model, padded.model]).method == "mean"
    ensemble, slow = pair([padded, tiny("gpt2")], "mean")
    assert tokens(ensemble, max_new_tokens=8) == [
        slow_ensembles.greedy(slow, "mean", x, 8) for x in PROMPTS
    ]
    with pytest.raises(runtime.OptionError, match="one vocabulary"):
        runtime.Ensemble([padded.model, tiny("llama").model], method="mean")


def test_members_of_any_precision_by_path_and_on_the_command_line(tiny):
    paths = [
        tiny("bart").bundle,
        tiny("gpt2", format="onnx", precision="int8", **GATE).bundle,
        tiny("llama").bundle,
    ]
    expected = runtime.Ensemble(paths[:2], [2, 1]).generate(PROMPTS[0], max_new_tokens=8)
    assert runtime.generate(paths, PROMPTS[0], weights=[2, 1, 0], max_new_tokens=8) == expected
    outcome = tercet(
        "generate",
        paths[0],
        PROMPTS[0],
        "--with",
        paths[1],
        "--weights",
        "2,1",
        "--max-new-tokens",
        8,
    )
    assert outcome.out == expected + "\n"


def test_a_member_with_few_positions_ends_the_output_or_abstains(tiny, build):
    short = Subject.converted(*build("gpt2", n_positions=24))
    with pytest.warns(runtime.TercetWarning, match="last position"):
        runtime.Ensemble([tiny("qwen3").model, short.model]).generate(
            "a", min_new_tokens=40, max_new_tokens=40
        )
    across = runtime.Ensemble([tiny("llama").model, short.model])
    assert len(tokens(across, ["a"], min_new_tokens=40, max_new_tokens=40)[0]) == 40


@pytest.mark.parametrize(
    ("arguments", "call", "named"),
    [
        ({"weights": [1, -1]}, {}, "not negative"),
        ({"weights": [0, 0]}, {}, "not all 0"),
        ({"weights": [1, float("nan")]}, {}, "finite"),
        ({"weights": [1]}, {}, "each of the 2"),
        ({"templates": ["{}"]}, {}, "each of the 2"),
        ({"method": "onion"}, {}, "Did you mean 'union'"),
        ({"method": "product"}, {}, "one vocabulary"),
        ({"steps": 3}, {}, "for deepen"),
        ({}, {"num_beams": 2}, "no beam search"),
        ({}, {"logits_processor": print}, "no logits_processor"),
        ({"method": "deepen"}, {"do_sample": True}, "greedily"),
    ],
)
def test_what_the_members_cannot_do_is_refused(tiny, arguments, call, named):
    with pytest.raises(runtime.OptionError, match=named):
        runtime.Ensemble([tiny("gpt2").model, tiny("llama").model], **arguments).generate(
            "a", **call
        )


def test_other_misuse_is_refused(tiny):
    members = [tiny("gpt2").model, tiny("llama").model]
    with pytest.raises(runtime.OptionError, match="two or more"):
        runtime.Ensemble(members[:1])
    with pytest.raises(runtime.OptionError, match="cannot score"):
        runtime.Ensemble(members).score("a", "b")
    with pytest.raises(runtime.InputError, match="text, not ids"):
        runtime.Ensemble(members).search([5, 6])


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.parametrize(
    ("names", "methods"),
    [
        (("google/flan-t5-small", "google/flan-t5-base"), ("mean", "product", "union")),
        (("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"), ("union",)),
    ],
)
def test_real_pairs(tmp_path, names, methods):
    slow, bundles = [], []
    for name in names:
        auto = (
            transformers.AutoModelForSeq2SeqLM
            if "t5" in name
            else transformers.AutoModelForCausalLM
        )
        model = auto.from_pretrained(name, dtype="float32", use_kernels=False)
        slow.append(Member(model, transformers.AutoTokenizer.from_pretrained(name)))
        bundles.append(convert("auto", name, tmp_path / name)[0])
    prompts = [
        "Translate to German: The ferry leaves at seven.",
        "Q: What is 火星 in English?\nA:",
        "A list of fruits:\n-",
    ]
    for method in methods:
        found = tokens(runtime.Ensemble(bundles, method=method), prompts, max_new_tokens=24)
        assert found == [slow_ensembles.greedy(slow, method, prompt, 24) for prompt in prompts]
