"""Decoding on a real GPU. Each format is skipped where its library has no CUDA."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import runtime
from runtime.core.errors import CudaUnavailableError
from tests.support import eager, models
from tests.support.files import tercet
from tests.support.subject import Subject
from tests.test_precision import GATE, overflowing_t5  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["onnx", "torchscript"])
def format(request):
    if request.param == "torchscript" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA here")
    if request.param == "onnx":
        from runtime.backends.fast.cuda.driver import require_cuda

        try:
            require_cuda(0)
        except CudaUnavailableError as error:
            pytest.skip(str(error))
    return request.param


def on_gpu(subject):
    with warnings.catch_warnings():
        warnings.simplefilter("error", runtime.TercetWarning)  # such as that capture failed
        model = runtime.load(subject.bundle)
    assert model.device == "cuda:0"
    return model


@pytest.mark.parametrize("kind", models.KINDS)
def test_every_family_gives_eager_modes_tokens(tiny, format, kind):
    subject = tiny(kind, format=format)
    model, inputs = on_gpu(subject), [subject.ids(length) for length in (1, 9, 300)]
    subject.assert_matches(inputs, model, max_new_tokens=16)
    subject.assert_matches(inputs, model, max_new_tokens=12, num_beams=4, no_repeat_ngram_size=2)
    target = subject.ids(150, seed=1)
    assert model.score(inputs[1], target) == pytest.approx(
        eager.log_probs(subject.eager, inputs[1], target), abs=5e-4
    )


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart", "qwen3", "gpt2"])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_low_precisions_pass_their_gate(tiny, format, kind, precision):
    if precision not in {"onnx": ("fp16", "int8", "int4"), "torchscript": ("fp16", "bf16")}[format]:
        pytest.skip("no such combination")
    subject = tiny(kind, format=format, precision=precision, **GATE)
    assert on_gpu(subject).generate("The ferry", max_new_tokens=8)
    assert tercet("parity", subject.bundle, "--device", "cuda").status == 0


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


def test_running_out_of_memory_leaves_the_model_usable(tiny):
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
