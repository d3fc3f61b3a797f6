"""The least time that a row's matmuls can take here, with everything else free."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
import torch

from benchmarks.processes import bundle
from benchmarks.rows import Row
from convert.emit.onnx.graph import MICROSOFT, Graph
from convert.emit.onnx.weight_file import WeightFile
from runtime.backends.device import Cpu
from runtime.bundle.folder import Bundle
from runtime.text.tokenizer import Tokenizer

_SIDE, _LAYERS, _MANY_ROWS = 2048, 24, 256  # 400 MB in fp32, which no cache holds
_BYTES = {"fp32": 1, "int8": 1, "int4": 0.64}  # read for each weight; in fp32 a draft reads them


@dataclass(frozen=True)
class Machine:
    """The best rates of ONNX Runtime's kernels."""

    bytes_a_second: float
    fp32_a_second: float  # multiplications, each with its addition
    int8_a_second: float

    @classmethod
    def measure(cls, threads: int) -> "Machine":
        (one, many), (_, bytes_many) = (_seconds(kind, threads) for kind in ("fp32", "int8"))
        weights = _LAYERS * _SIDE**2
        return cls(
            4 * weights / one, _MANY_ROWS * weights / many, _MANY_ROWS * weights / bytes_many
        )

    def __str__(self) -> str:
        return (
            f"Memory gives {self.bytes_a_second / 1e9:.0f} GB/s, fp32 "
            f"{2 * self.fp32_a_second / 1e9:.0f} GFLOP/s and int8 "
            f"{2 * self.int8_a_second / 1e9:.0f} GOP/s."
        )


def least_seconds(
    machine: Machine, row: Row, precision: str, inputs: list[str], outputs: list[str]
) -> float:
    """Prefill is bound by arithmetic; steps by that or by memory, whichever is slower."""
    exact = Bundle.open(bundle(row.model))
    manifest = exact.manifest
    assert manifest.embeddings is not None
    tokenizer = Tokenizer(manifest.tokenizer, exact.file)
    read = sum(len(tokenizer.encode(text)) for text in inputs)  # a chat's history counts once
    steps = sum(len(tokenizer.encode(text, as_target=True)) for text in outputs)
    rows = steps * (manifest.generation | row.options).get("num_beams", 1)

    layers = _weights(exact, "decoder_with_past")
    readers = layers if row.decoder_only else _weights(exact, "encoder", "decoder_init")
    head = manifest.network.vocab_size * manifest.embeddings.width
    rate = machine.fp32_a_second if precision == "fp32" else machine.int8_a_second
    # Beams need the exact head, for its probabilities.
    arithmetic = rows * (layers / rate + head / (rate if rows > steps else machine.int8_a_second))
    memory = steps * (layers * _BYTES[precision] + head * _BYTES["int4"]) / machine.bytes_a_second
    return float(read * readers / rate + (arithmetic if row.bulk else max(arithmetic, memory)))


def _weights(exact: Bundle, *graphs: str) -> int:
    """In the layers' matmuls."""
    total = 0
    for name in graphs:
        graph = onnx.load(exact.graph("cpu", name), load_external_data=False).graph
        total += sum(math.prod(x.dims) for x in graph.initializer if x.name.endswith(".T"))
    return total


def _seconds(precision: str, threads: int) -> tuple[float, float]:
    """For a pass over the weights with one row, and with many."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with WeightFile(folder / "weights.bin", int) as file:
            graph = Graph(file, 24)
            x = graph.input("x", np.float32, ["rows", _SIDE])
            for layer in range(_LAYERS):
                # Random, since equal weights end up in the same memory, which a cache then holds.
                weight = torch.randn(_SIDE, _SIDE)
                if precision == "fp32":
                    matrix = file.put(str(layer), weight / _SIDE**0.5)
                    x = graph.op("MatMul", x, graph.stored(matrix))
                else:
                    codes = graph.stored(file.put(str(layer), (10 * weight).char()))
                    scale = graph.literal(0.1 / _SIDE**0.5, np.float32)
                    x = graph.op("DynamicQuantizeMatMul", x, codes, scale, domain=MICROSOFT)
            graph.output("y", x, np.float32, ["rows", _SIDE])
            graph.save(folder / "products.onnx")
        session = Cpu(threads).open(folder / "products.onnx")

        def timed(rows: int) -> float:
            start = perf_counter()
            session.run(None, {"x": np.ones((rows, _SIDE), np.float32)})
            return perf_counter() - start

        return min(timed(1) for _ in range(30)), min(timed(_MANY_ROWS) for _ in range(5))
