"""Run with the mock driver: put each bundle's graphs on the real CUDA provider, and step them."""

import json
import sys
from unittest import mock

import numpy as np
import onnxruntime

from runtime.backends.device import _LEVELS
from runtime.backends.fast.backend import optimization
from runtime.backends.fast.cuda import backend as cuda
from runtime.backends.fast.cuda.gpu import CUDA_PROVIDER, Gpu
from runtime.bundle.folder import Bundle
from runtime.bundle.probe import _pattern
from runtime.core.budget import MemoryBudget
from runtime.core.optimizations import ALL
from runtime.core.options import Options
from runtime.core.request import Request
from runtime.core.scores import Share


def nodes_out_of_place(bundle, name):
    """Those left on the CPU, and any that rearranges weights at every run."""
    path = bundle.graph("cuda", name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = _LEVELS[optimization(bundle, "cuda")]
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, [CUDA_PROVIDER], enable_fallback=0)
    return sorted(
        {
            node.op_type
            for part in session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
            if part.ep_name != CUDA_PROVIDER or node.op_type in ("BitwiseXor", "Expand")
        }
    )


def take_steps(bundle):
    with mock.patch.object(cuda, "prove"):  # the scores are meaningless
        backend = cuda.CudaBackend(bundle, Gpu(0), MemoryBudget(1 << 30), ALL)
    batch, has_encoder = backend.open(), bundle.manifest.network.has_encoder
    requests = [Request([5] * size * has_encoder, [5], 1, 999, Options()) for size in (3, 4, 5)]
    for request in requests:
        request.features = _pattern(backend.network)
    batch.admit(requests)
    chains = {request: request.tree.chain([5] * 140) for request in requests}
    for at in (1, 2, 3, 4, 135, 136, 137):
        (scores,) = batch.step({request: [nodes[at]] for request, nodes in chains.items()})[
            requests[1]
        ]
        if at == 3:
            batch.release(requests[0])
            del chains[requests[0]]
    if backend.network.mel_bands:
        batch.align(requests[1], [5] * 9)
    elif has_encoder:
        backend.encoder.encode_by_stages(Request([5] * 9, [5], 1, 9, Options()), 3)
    backend.memory.mix([Share(scores.table, [0], [0.0], 1.0)], len(scores.logits()), mean=True)
    return backend.captures.enabled


if __name__ == "__main__":
    np.seterr(all="ignore")
    for folder in sys.argv[1:]:
        bundle = Bundle.open(folder)
        graphs = bundle.manifest.graphs["cuda"]
        left = {name: nodes_out_of_place(bundle, name) for name in graphs}
        print(json.dumps({"left": left, "capturing": take_steps(bundle)}), file=sys.stderr)
