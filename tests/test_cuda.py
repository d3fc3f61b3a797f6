"""All of the CUDA path that can be shown without a GPU."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import runtime
from convert.pipeline import convert
from runtime.backends.fast.cuda import driver as cuda
from runtime.backends.fast.cuda import memory
from runtime.backends.fast.cuda import runner as capture
from runtime.backends.fast.memory import BlockShape
from runtime.core.errors import CudaUnavailableError
from tests.support import eager, mock_driver, models
from tests.support.emulated_gpu import EmulatedGpu, load_on
from tests.support.files import copy_of, corrupt_weight
from tests.test_precision import FAMILIES, GATE
from tests.test_quantized_checkpoints import REAL


def has_driver():
    try:
        return bool(cuda.gpu_count())
    except CudaUnavailableError:
        return False


needs_gpu_wheel = pytest.mark.skipif(
    not mock_driver.PROVIDER.exists(), reason="needs onnxruntime-gpu on Linux"
)
needs_mock_driver = pytest.mark.skipif(
    not (mock_driver.PROVIDER.exists() and mock_driver.HEADERS.exists() and shutil.which("cc")),
    reason="needs onnxruntime-gpu on Linux, a C compiler and CUDA's headers",
)


@pytest.fixture
def emulated(tiny):
    def load(kind, gpu=None, **settings):
        subject, gpu = tiny(kind, **settings), gpu or EmulatedGpu()
        return subject, load_on(gpu, subject.bundle), gpu

    return load


def python(*arguments, libraries):
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("kind", models.KINDS)
def test_cuda_graphs_under_replay_give_eager_modes_tokens(emulated, kind):
    subject, model, gpu = emulated(kind)
    inputs = [subject.ids(length) for length in (2, 9, 140)]
    subject.assert_matches(inputs, model, max_new_tokens=12)
    subject.assert_matches(inputs[:2], model, max_new_tokens=12, num_beams=3)
    assert gpu.replays > gpu.captures > 0


@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen2"])
def test_caches_that_grow_refill_and_compact_on_the_device(emulated, kind):
    subject, model, _ = emulated(kind)
    subject.assert_matches(
        [subject.ids(9)], model, num_beams=5, min_new_tokens=150, max_new_tokens=150
    )
    inputs = [subject.ids(1 + seed % 40, seed) for seed in range(150)]
    options = {"max_new_tokens": 16, "eos_token_id": list(range(4, 150, 6))}
    assert model.generate(inputs, **options) == subject.model.generate(inputs, **options)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "seed": 1,
        "max_new_tokens": 9,
        "repetition_penalty": 0.8,
    }
    assert model.generate(inputs[:3], **sampling) == subject.model.generate(inputs[:3], **sampling)
    target = subject.ids(100)
    assert model.score(inputs[5], target) == pytest.approx(
        eager.log_probs(subject.eager, inputs[5], target), abs=5e-4
    )


def test_a_cache_too_large_for_one_kernel_is_zeroed_and_moved_in_parts(emulated, monkeypatch):
    monkeypatch.setattr(memory, "MOST_ZEROED", 3000)
    monkeypatch.setattr(memory, "MOST_MOVED", 100)
    subject, model, _ = emulated("t5-v1.1")
    on_device = model.scheduler.backend.memory
    block = on_device.zeros(BlockShape(4, 3, 2, 37, 8), np.dtype(np.float32))
    assert not on_device.read(block).any()
    inputs = [subject.ids(9), subject.ids(30)]
    subject.assert_matches(inputs, model, num_beams=5, min_new_tokens=40, max_new_tokens=40)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "qwen3"])
def test_low_precision_cuda_graphs_agree_with_the_cpus(emulated, kind, precision):
    subject, model, _ = emulated(kind, format="onnx", precision=precision, **GATE)
    ids, target = subject.ids(9), subject.ids(20)
    errors = np.abs(np.subtract(model.score(ids, target), subject.model.score(ids, target)))
    # The two round the inputs of 8-bit layers differently: by block, and by row.
    assert errors.max() < 0.02 if precision == "fp16" else errors.mean() < 0.1


def bytes_per_step(model, gpus, **options):
    """To the host and to the device, from the difference between two outputs' lengths."""

    def totals(steps):
        before = np.sum([(gpu.to_host, gpu.to_device) for gpu in gpus], axis=0)
        model.generate("The ferry", min_new_tokens=steps, max_new_tokens=steps, **options)
        return np.sum([(gpu.to_host, gpu.to_device) for gpu in gpus], axis=0) - before

    return (totals(15) - totals(5)) / 10


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 1), ({"num_beams": 4}, 4), ({"do_sample": True, "seed": 0}, 1)]
)
def test_only_candidates_cross_to_the_host(emulated, options, rows):
    candidates = 64 * (8 + 4) + 4
    _, model, gpu = emulated("bart")
    to_host, to_device = bytes_per_step(model, [gpu], **options)
    assert to_host == rows * candidates
    assert to_device < rows * 2500  # ids, and a distance for each slot
    _, other, other_gpu = emulated("gpt2")
    for method in ("mean", "product"):
        ensemble = runtime.Ensemble([model, other], method=method)
        assert bytes_per_step(ensemble, [gpu, other_gpu], **options)[0] <= 3 * rows * candidates


@pytest.mark.parametrize(
    ("method", "other"), [("mean", "gpt2"), ("product", "gpt2"), ("union", "llama")]
)
def test_ensembles_on_the_device_give_the_hosts_answers(emulated, method, other):
    (first, first_on_gpu, _), (second, second_on_gpu, _) = emulated("bart"), emulated(other)

    def run(*members):
        ensemble = runtime.Ensemble(members, [2, 1], method)
        return ensemble.search(
            ["The ferry", "Prices"], max_new_tokens=10, num_beams=1 if method == "union" else 3
        )

    for members in ((first_on_gpu, second_on_gpu), (first.model, second_on_gpu)):
        for (found,), (expected,) in zip(
            run(*members), run(first.model, second.model), strict=True
        ):
            assert found.token_ids == expected.token_ids
            assert found.score == pytest.approx(expected.score, abs=1e-3)


def test_captures_are_reused_and_bounded(emulated, monkeypatch):
    subject, model, gpu = emulated("t5")
    model.generate(subject.ids(5), max_new_tokens=5)
    captured = gpu.captures
    for length in (3, 17, 60):
        model.generate(subject.ids(length), max_new_tokens=20)
    assert gpu.captures == captured
    monkeypatch.setattr(capture, "MAX_CAPTURES", captured + 2)
    for count in (2, 3, 7, 12):
        subject.assert_matches(
            [subject.ids(4, seed) for seed in range(count)], model, num_beams=2, max_new_tokens=4
        )
    assert gpu.captures == captured + 2


class CannotCapture(EmulatedGpu):
    allowed = 0

    def on_capture(self):
        if self.captures >= self.allowed:
            raise RuntimeError("operation not permitted when stream is capturing")


class StaleReplay(EmulatedGpu):
    replay_does_nothing = True


@pytest.mark.parametrize("gpu", [CannotCapture, StaleReplay])
def test_if_capture_fails_or_disagrees_it_decodes_without(emulated, gpu):
    with pytest.warns(runtime.TercetWarning, match="without CUDA graphs"):
        subject, model, gpu = emulated("t5-v1.1", gpu())
    replays = gpu.replays
    subject.assert_matches([subject.ids(5)], model, max_new_tokens=10)
    assert gpu.replays == replays


def test_a_capture_that_fails_later_costs_no_answer(emulated):
    gpu = CannotCapture()
    gpu.allowed = 2
    subject, model, _ = emulated("t5-v1.1", gpu)
    with pytest.warns(runtime.TercetWarning, match="without CUDA graphs"):
        subject.assert_matches([subject.ids(5)], model, max_new_tokens=10, num_beams=4)


def test_a_device_that_computes_wrongly_is_refused(tiny, tmp_path):
    bundle = copy_of(tiny("t5-v1.1").bundle, tmp_path)
    corrupt_weight(bundle, "decoder_with_past.cuda.onnx", "decoder.final_layer_norm")
    with pytest.raises(runtime.DeviceError, match="would give wrong text"):
        load_on(EmulatedGpu(), bundle)


def test_out_of_device_memory_a_batch_shrinks_and_only_a_lone_request_fails(emulated):
    class Small(EmulatedGpu):
        def call(self, session, **inputs):
            if np.prod(inputs.get("shape", 0)) > 100_000:
                raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory")
            return super().call(session, **inputs)

    subject, model, _ = emulated("t5", Small())
    subject.assert_matches([subject.ids(5, seed) for seed in range(64)], model, max_new_tokens=4)
    with pytest.raises(runtime.DeviceError, match="ran out of memory"):
        model.generate(subject.ids(2000), max_new_tokens=4)
    subject.assert_matches([subject.ids(5)], model, max_new_tokens=4)


@pytest.fixture(scope="module")
def every_bundle(tiny, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("quantized")
    bundles = [tiny(kind).bundle for kind in [*models.KINDS, "whisper"]]
    bundles.append(tiny("whisper", precision="int8", **GATE).bundle)
    for precision in ("fp16", "int8", "int4"):
        bundles += [
            tiny(kind, format="onnx", precision=precision, **GATE).bundle for kind in FAMILIES
        ]
    return bundles + [
        convert("auto", folder, tmp_path / folder.name)[0] for folder in sorted(REAL.iterdir())
    ]


def test_the_step_graph_has_no_control_flow_and_reads_no_size(every_bundle):
    # The inputs that CUDA kernels take from host memory, where a replay freezes them.
    from_host = {"Reshape": 1, "Split": 1, "TopK": 1, "Unsqueeze": 1, "Pad": 1}
    for bundle in every_bundle:
        graph = onnx.load(bundle / "decoder_with_past.cuda.onnx", load_external_data=False).graph
        constants = {tensor.name for tensor in graph.initializer}
        assert not {node.op_type for node in graph.node} & {
            "If",
            "Loop",
            "Scan",
            "Shape",
            "Range",
            "NonZero",
        }
        assert all(
            node.input[from_host[node.op_type]] in constants
            for node in graph.node
            if node.op_type in from_host
        )
        assert not [output.name for output in graph.output if output.name.startswith("cross")]


@needs_mock_driver
def test_the_real_cuda_provider_has_a_kernel_for_every_node_and_captures_the_step(
    every_bundle, tmp_path
):
    run = python(
        "-m", "tests.support.on_mock_driver", *every_bundle, libraries=mock_driver.build(tmp_path)
    )
    assert run.returncode == 0, run.stderr[-2000:]
    reports = [json.loads(line) for line in run.stderr.splitlines() if line.startswith("{")]
    assert len(reports) == len(every_bundle)
    for report in reports:
        assert report["capturing"]
        # Only arithmetic on a shape may stay on the host, and none of that in the step.
        allowed = {"encoder": ["Gather"], "rank": ["Min"]}
        assert {
            name: left
            for name, left in report["left"].items()
            if left not in ([], allowed.get(name))
        } == {}
    assert run.stdout.count("replay") > run.stdout.count("capture\n") >= len(every_bundle)
    assert "forbidden" not in run.stdout


_LOAD = """
import sys, runtime, onnxruntime
onnxruntime.preload_dlls = lambda: None  # or it would find the real libraries that torch brings
print(runtime.load(sys.argv[1]).device)
try:
    runtime.load(sys.argv[1], "cuda")
except runtime.DeviceError as error:
    print(error)
"""


@needs_mock_driver
@pytest.mark.parametrize(
    ("libraries", "named"),
    [(["libcuda.so.1"], "pip install 'onnxruntime-gpu[cuda"), (None, "would give wrong text")],
)
def test_the_real_wheel_with_no_libraries_or_with_dead_kernels_is_refused(
    tiny, tmp_path, libraries, named
):
    if libraries and has_driver():
        pytest.skip("this machine may have the real libraries")
    run = python("-c", _LOAD, tiny("t5").bundle, libraries=mock_driver.build(tmp_path, libraries))
    assert "cpu" in run.stdout.splitlines()
    assert named in run.stdout
    assert "Using the CPU" in run.stderr
    assert "[W:onnxruntime" not in run.stderr


@needs_gpu_wheel
@pytest.mark.skipif(has_driver(), reason="needs a machine with no GPU")
def test_the_real_wheel_with_no_driver_never_falls_back(tiny):
    assert runtime.load(tiny("t5").bundle, "auto").device == "cpu"
    with pytest.raises(runtime.DeviceError, match="NVIDIA driver"):
        runtime.load(tiny("t5").bundle, "cuda")


@pytest.mark.parametrize(("both", "named"), [(False, "CPU-only wheel"), (True, "both installed")])
def test_the_wrong_wheel_is_named(tiny, monkeypatch, both, named):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    monkeypatch.setattr(cuda, "_installed", lambda name: both)
    monkeypatch.setattr(cuda.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(runtime.DeviceError, match=f"{named}.*pip install onnxruntime-gpu"):
        runtime.load(tiny("t5").bundle, "cuda")
    with pytest.raises(runtime.DeviceError, match="no cuda:3"):
        runtime.load(tiny("t5").bundle, "cuda:3")


def test_the_standard_layout_says_what_runs_on_cuda(tiny):
    with pytest.raises(runtime.DeviceError, match="--layout fast or --format torchscript"):
        runtime.load(tiny("t5", layout="standard").bundle, "cuda")
