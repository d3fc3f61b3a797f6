"""Tests that fill a real GPU's memory, and so run alone."""

import numpy as np
import pytest
import torch

import runtime
from runtime.backends.fast.memory import BlockShape, Move
from tests.test_gpu import on_gpu, onnx  # noqa: F401

pytestmark = [
    pytest.mark.whole_gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA here"),
]


@pytest.mark.usefixtures("onnx")
def test_running_out_of_memory_leaves_an_onnx_model_usable(tiny):
    subject = tiny("t5")
    model = on_gpu(subject)
    subject.assert_matches([subject.ids(5)], model, max_new_tokens=5)
    taken = torch.empty(torch.cuda.mem_get_info()[0] - (20 << 20), dtype=torch.uint8, device="cuda")
    with pytest.raises(runtime.DeviceError, match="ran out of memory"):
        model.generate(subject.ids(30000), max_input_tokens=30000, max_new_tokens=2)
    del taken
    torch.cuda.empty_cache()
    subject.assert_matches([subject.ids(5), subject.ids(300)], model, max_new_tokens=5)


@pytest.mark.usefixtures("onnx")
def test_a_cache_of_more_than_two_billion_values_is_zeroed_and_copied(tiny):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    memory, dtype = on_gpu(tiny("qwen2")).scheduler.backend.memory, np.dtype(np.float32)
    shape = BlockShape(tensors=64, rows=5, heads=8, slots=8192, head_size=128)
    large = memory.zeros(shape, dtype)
    on_device(large).fill_(7)
    del large  # the next one takes its memory
    large, small = memory.zeros(shape, dtype), memory.zeros(shape._replace(rows=1, slots=4), dtype)
    assert not on_device(large).any()
    on_device(small).normal_()
    torch.cuda.synchronize()
    memory.copy(small, large, [Move(0, range(4), 4, 8188)])
    memory.copy(large, large, [Move(4, range(8188, 8192), 3, 1)])
    assert torch.equal(on_device(large)[:, 3, :, 1:5], on_device(small)[:, 0])


def on_device(block):
    """The block's own memory, as torch sees it."""

    class View:
        __cuda_array_interface__ = {  # noqa: RUF012
            "shape": tuple(block.shape),
            "typestr": block.dtype.str,
            "data": (block.address, False),
            "version": 2,
        }

    return torch.as_tensor(View())
