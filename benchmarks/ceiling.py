"""The least time that a row's matmuls can take here, with everything else free."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import transformers

from benchmarks.processes import checkpoint
from benchmarks.rows import Output, Row
from convert.emit.onnx.graph import MICROSOFT, Graph
from convert.emit.onnx.weight_file import WeightFile
from runtime.backends.device import Cpu

_SIDE, _LAYERS, _MANY_ROWS = 2048, 24, 256  # 400 MB in fp32, which no cache holds
_BYTES = {"fp32": 1, "int8": 1, "int4": 0.64}  # read for each weight; in fp32 a draft reads them
_READS_THE_SOURCE = re.compile(r"encoder\.|(EncDecAttention|encoder_attn)\.[kv]")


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
    machine: Machine, row: Row, precision: str, inputs: list[str], outputs: list[Output]
) -> float:
    """Prefill is bound by arithmetic; steps by that or by memory, whichever is slower."""
    source = checkpoint(row.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    options = transformers.GenerationConfig.from_pretrained(source).to_diff_dict() | row.options
    read = sum(map(len, tokenizer(inputs)["input_ids"]))  # a chat's history counts once
    if row.kind == "scoring":
        tokens = read
    elif options.get("min_new_tokens") == options.get("max_new_tokens", 0):
        tokens = len(inputs) * options["max_new_tokens"]
    else:
        tokens = sum(map(len, tokenizer(outputs)["input_ids"]))
    rows = tokens * options.get("num_beams", 1)

    readers, layers, head = _weights(source)
    rate = machine.fp32_a_second if precision == "fp32" else machine.int8_a_second
    # Beams and scoring need the exact head, for its probabilities.
    head_rate = rate if rows > tokens or row.kind == "scoring" else machine.int8_a_second
    arithmetic = rows * (layers / rate + head / head_rate)
    steps = tokens / (row.per_call * row.clients)
    memory = steps * (layers * _BYTES[precision] + head * _BYTES["int4"]) / machine.bytes_a_second
    return float(read * readers / rate + max(arithmetic, memory))


def _weights(source: str) -> tuple[int, int, int]:
    """In the matmuls of an input's token, of a new token's layers, and of the LM head."""
    config = transformers.AutoConfig.from_pretrained(source)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    linears = ((name, x) for name, x in model.named_modules() if isinstance(x, torch.nn.Linear))
    sizes = {name: linear.weight.numel() for name, linear in linears}
    head = sizes.pop("lm_head")
    of_source = sum(size for name, size in sizes.items() if _READS_THE_SOURCE.search(name))
    layers = sum(sizes.values()) - of_source
    return of_source or layers, layers, head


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
