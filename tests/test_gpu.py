"""Decoding on a real GPU. Each format is skipped where its library has no CUDA."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import runtime
from convert.pipeline import convert
from runtime.backends.fast.cuda import runner
from runtime.backends.fast.cuda.driver import require_cuda
from runtime.core.errors import CudaUnavailableError
from runtime.scheduler.loop import Loop
from tests.support import eager, models, speech
from tests.support.files import tercet
from tests.support.spies import count_calls
from tests.support.subject import Subject
from tests.test_memory_budget import BUDGET, exactly
from tests.test_precision import FAMILIES, GATE, overflowing_t5  # noqa: F401
from tests.test_quantized_checkpoints import REAL, bundle_logits, distance
from tests.test_released_files import BUNDLES, RECORDED, assert_recorded_answers

pytestmark = pytest.mark.gpu


@pytest.fixture
def onnx():
    try:
        require_cuda(0)
    except CudaUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["onnx", "torchscript"])
def format(request):
    if request.param == "onnx":
        request.getfixturevalue("onnx")
    elif not torch.cuda.is_available():
        pytest.skip("torch has no CUDA here")
    return request.param


@pytest.fixture
def with_and_without_capture(format, monkeypatch):
    """Loop over it, to check one conversion both ways."""

    def ways():
        yield
        if format == "onnx":
            monkeypatch.setattr(runner, "MAX_CAPTURES", 0)
            yield

    return ways()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whisper_transcribes_and_times_words(tiny, format, precision, with_and_without_capture):
    subject = tiny("whisper", format=format, precision=precision)
    assert tercet("parity", subject.bundle, "--device", "cuda").status == 0
    for _ in with_and_without_capture if precision == "fp32" else ():
        model, recordings = on_gpu(subject), [speech.noise(1.3), speech.noise(5.1, seed=1)]
        speech.assert_matches(subject, recordings, model, num_beams=2)
        speech.assert_words_match(subject, model, recordings[1], language="en")


def on_gpu(subject, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error", runtime.TercetWarning)  # such as that capture failed
        model = runtime.load(getattr(subject, "bundle", subject), **settings)
    assert model.device == "cuda:0"
    return model


@pytest.fixture(autouse=True)
def no_capture_fails_later():
    with warnings.catch_warnings(record=True) as seen:
        yield
    assert not [str(x.message) for x in seen if "CUDA graphs" in str(x.message)]


@pytest.mark.parametrize("kind", models.KINDS)
def test_every_family_gives_eager_modes_tokens(tiny, format, with_and_without_capture, kind):
    subject = tiny(kind, format=format)
    inputs, target = [subject.ids(length) for length in (1, 9, 300)], subject.ids(150, seed=1)
    for _ in with_and_without_capture:
        model = on_gpu(subject)
        subject.assert_matches(inputs, model, max_new_tokens=16)
        subject.assert_matches(
            inputs, model, max_new_tokens=12, num_beams=4, no_repeat_ngram_size=2
        )
        assert model.score(inputs[1], target) == pytest.approx(
            eager.log_probs(subject.eager, inputs[1], target), abs=5e-4
        )


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    ("format", "precision"),
    [("onnx", x) for x in ("fp16", "int8", "int4")]
    + [("torchscript", x) for x in ("fp16", "bf16")],
    indirect=["format"],
)
def test_low_precisions_pass_their_gate(tiny, format, with_and_without_capture, kind, precision):
    subject = tiny(kind, format=format, precision=precision, **GATE)
    for _ in with_and_without_capture:
        assert on_gpu(subject).generate("The ferry", **exactly(8))
        outcome = tercet("parity", subject.bundle, "--device", "cuda")
        assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.usefixtures("onnx")
@pytest.mark.parametrize("name", ["gptq-v1-actorder", "gptq-v2-asym", "awq"])
def test_gptq_and_awq_give_their_own_kernels_logits(tmp_path, name):
    bundle, _ = convert("llama", REAL / name, tmp_path / "out")
    expected = np.load(REAL / name / "expected.npz")
    for ids, logits in zip(expected["input_ids"], expected["logits"], strict=True):
        found = bundle_logits(bundle, ids.tolist(), "cuda")
        assert distance(found, logits.astype(np.float32)) < 0.01


@pytest.mark.usefixtures("onnx")
@pytest.mark.parametrize("name", [x for x in RECORDED if any((BUNDLES / x).glob("*.cuda.onnx"))])
def test_a_released_bundle_gives_its_recorded_answers(name):
    assert_recorded_answers(on_gpu(BUNDLES / name), name)


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen2"])
def test_caches_that_grow_refill_and_compact(tiny, format, kind):
    subject = tiny(kind, format=format)
    model = on_gpu(subject)
    subject.assert_matches([subject.ids(9)], model, num_beams=5, **exactly(150))
    inputs = [subject.ids(1 + seed % 40, seed) for seed in range(300)]
    options = {"max_new_tokens": 16, "eos_token_id": list(range(4, 150, 6))}
    assert model.generate(inputs, **options) == subject.model.generate(inputs, **options)


@pytest.mark.parametrize(("kind", "length"), [("t5-v1.1", 2500), ("qwen2", 590)])
def test_long_inputs_and_repeated_ones(tiny, format, kind, length):
    subject = tiny(kind, format=format)
    model, long = on_gpu(subject), subject.ids(length)
    for seed in (0, 1, 1):
        subject.assert_matches([long + subject.ids(3, seed)], model, max_new_tokens=4)


def test_a_small_budget_preempts_and_changes_no_answer(tiny, format, monkeypatch):
    subject, preemptions = tiny("qwen2", format=format), count_calls(monkeypatch, Loop, "_preempt")
    model = on_gpu(subject, cache_bytes=BUDGET if format == "onnx" else 2 * BUDGET)
    subject.assert_matches([subject.ids(2, seed) for seed in range(12)], model, **exactly(70))
    assert preemptions


def test_models_load_and_decode_side_by_side(tiny, format):
    subjects = [tiny(kind, format=format) for kind in ("t5", "qwen2")] * 3

    def run(subject, device):
        with runtime.load(subject.bundle, device) as model:
            return [
                model.generate([subject.ids(4, seed) for seed in range(count)], **exactly(6))
                for count in (1, 3, 9, 20)
            ]

    with ThreadPoolExecutor(len(subjects)) as pool:
        found = list(pool.map(run, subjects, ["cuda"] * len(subjects)))
    assert found == [run(subject, "cpu") for subject in subjects]


@pytest.mark.usefixtures("onnx")
def test_a_program_loads_decodes_and_ends_in_silence(tiny):
    program = "import sys, runtime; runtime.load(sys.argv[1], 'cuda').generate([5, 6, 7])"
    run = subprocess.run(
        [sys.executable, "-c", program, tiny("t5").bundle], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_t5_does_not_overflow_in_real_fp16(format, overflowing_t5):  # noqa: F811
    subject = Subject.converted(*overflowing_t5, format=format, precision="fp16")
    ids, target = subject.ids(12), subject.ids(30)
    errors = np.subtract(
        on_gpu(subject).score(ids, target), eager.log_probs(subject.eager, ids, target)
    )
    assert np.abs(errors).mean() < 0.02


def test_sampling_streams_and_threads_give_the_cpus_answers(tiny, format):
    subject = tiny("llama", format=format)
    model = on_gpu(subject)

    def call(model, seed):
        options = {"do_sample": True, "seed": seed, "top_k": seed % 3 * 20, "max_new_tokens": 12}
        return "".join(model.stream(subject.ids(2 + seed, seed), **options))

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(call, [model] * 24, range(24)))
    assert found == [call(subject.model, seed) for seed in range(24)]


@pytest.mark.parametrize(
    ("method", "other"),
    [("mean", "gpt2"), ("product", "gpt2"), ("union", "llama"), ("deepen", "llama")],
)
def test_ensembles_give_the_cpus_answers(tiny, format, method, other):
    subjects = [tiny("bart", format=format), tiny(other, format=format)]
    options = {"max_new_tokens": 10, "num_beams": 3 if other == "gpt2" else 1}

    def run(members):
        return runtime.Ensemble(members, [2, 1], method).generate(
            ["The ferry", "Prices rose"], **options
        )

    expected = run([subject.model for subject in subjects])
    assert run([on_gpu(subject) for subject in subjects]) == expected
    assert run([on_gpu(subjects[0]), subjects[1].model]) == expected


def test_running_out_of_memory_leaves_a_torchscript_model_usable(tiny):
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA here")
    subject = tiny("t5", format="torchscript")
    model = on_gpu(subject)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2e8) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(runtime.DeviceError, match="ran out of memory"):
            model.generate(subject.ids(8000), max_input_tokens=8000, max_new_tokens=2)
        subject.assert_matches([subject.ids(5)], model, max_new_tokens=5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_gpu_that_is_not_there_is_named(tiny, format):
    with pytest.raises(runtime.DeviceError, match="no cuda:99"):
        runtime.load(tiny("t5", format=format).bundle, "cuda:99")
