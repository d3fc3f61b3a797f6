"""The time, memory and disk that converting takes, beside Optimum's export."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.engines import engine_class
from benchmarks.engines.engine import Setup
from benchmarks.fidelity import megabytes, weight_megabytes
from benchmarks.processes import measured, python_for
from benchmarks.random_models import save_tokenizer
from benchmarks.rows import BART, T5_SMALL

_GROUP = 128


def report(engine: str, model: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(engine, model, precision, f"{folder}/out", threads=0)
        (command,) = engine_class(engine).conversion(setup, str(python_for(engine)))
        seconds, peak = measured(command)
        share = megabytes(setup.folder) / weight_megabytes(model)
        print(
            f"  {engine}: {seconds:.1f} s, {peak:.0f} MB at peak, {share:.2f}x the weights on disk",
            flush=True,
        )


def save_random_gptq(folder: Path) -> int:
    """A 4-bit Llama with act-order, never whole in floating point. Returns its parameter count."""
    config = transformers.LlamaConfig(
        hidden_size=3072, intermediate_size=8192, num_hidden_layers=26, num_attention_heads=24
    )
    with torch.device("meta"):
        shapes = {
            name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()
        }
    torch.manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = (
                torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * 0.05
            ).half()
            continue
        (outputs, inputs), layer = shape, name.removesuffix(".weight")
        # Codes of 1 to 15 about a zero point of 8, so that the weights centre on zero.
        low, high = torch.randint(1, 16, (2, inputs // 8, outputs * 4), dtype=torch.uint8)
        tensors[f"{layer}.qweight"] = (low | high << 4).view(torch.int32)
        tensors[f"{layer}.qzeros"] = torch.full(
            (inputs // _GROUP, outputs // 8), 0x77777777, dtype=torch.int32
        )
        tensors[f"{layer}.scales"] = torch.full((inputs // _GROUP, outputs), 0.002).half()
        tensors[f"{layer}.g_idx"] = (torch.randperm(inputs) // _GROUP).int()
    save_file(tensors, folder / "model.safetensors")
    save_tokenizer(config.vocab_size, folder)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": True}
    (folder / "config.json").write_text(
        json.dumps(config.to_dict() | {"quantization_config": settings})
    )
    return sum(shape.numel() for shape in shapes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=[T5_SMALL, BART])
    parser.add_argument(
        "--large", action="store_true", help="also a random 4-bit model of 3 billion"
    )
    arguments = parser.parse_args()
    for model in arguments.models:
        print(f"{model} ({weight_megabytes(model):.0f} MB)")
        for engine in ("tercet", "optimum"):
            report(engine, model, "fp32")
    if arguments.large:
        with tempfile.TemporaryDirectory() as folder:
            count = save_random_gptq(Path(folder))
            print(f"GPTQ, {count / 1e9:.2f} billion weights ({weight_megabytes(folder):.0f} MB)")
            report("tercet", folder, "int4")


if __name__ == "__main__":
    main()
