"""The engines that run behind transformers' interface: eager mode, Optimum and OpenVINO."""

from collections.abc import Callable
from typing import Any

from benchmarks.engines.engine import BULK_BATCH, Command, Engine, Options, Setup, has_encoder

_COMPILED_LENGTH = 32  # inputs are padded to a multiple of it, since each shape compiles anew


class _Transformers(Engine):
    _pad_to: int | None = None

    def __init__(self, setup: Setup, model: Any, torch_threads: int) -> None:
        import torch
        import transformers

        super().__init__(setup)
        torch.set_num_threads(torch_threads)
        self._model = model
        self._has_encoder = has_encoder(setup.model)
        side = "right" if self._has_encoder else "left"
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model, padding_side=side)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def generate(self, texts: list[str], options: Options) -> list[str]:
        def of_batch(indices: list[int]) -> list[str]:
            inputs = self._padded(texts, indices)
            ids = self._model.generate(**inputs, **options)
            new = ids if self._has_encoder else ids[:, inputs["input_ids"].shape[1] :]
            return list(self._tokenizer.batch_decode(new, skip_special_tokens=True))

        return _in_sorted_batches(texts, of_batch)

    def score(self, texts: list[str], targets: list[str]) -> list[float]:
        import torch

        def of_batch(indices: list[int]) -> list[float]:
            wanted = self._padded(targets, indices)
            ids, mask = wanted["input_ids"], wanted["attention_mask"]
            shifted = ids.roll(1, dims=1)
            shifted[:, 0] = self._model.config.decoder_start_token_id
            with torch.inference_mode():
                logits = self._model(
                    **self._padded(texts, indices), decoder_input_ids=shifted
                ).logits
            log_probs = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
            return list(((log_probs * mask).sum(1) / mask.sum(1)).tolist())

        return _in_sorted_batches(targets, of_batch)

    def _padded(self, texts: list[str], indices: list[int]) -> Any:
        chosen = [texts[at] for at in indices]
        batch = self._tokenizer(
            chosen, return_tensors="pt", padding=True, pad_to_multiple_of=self._pad_to
        )
        return batch.to(self.setup.device)


class Eager(_Transformers):
    def __init__(self, setup: Setup) -> None:
        import transformers

        dtype = "float16" if setup.precision == "fp16" else "float32"
        loader = getattr(transformers, f"AutoModelFor{_kind(setup)}")
        model = loader.from_pretrained(setup.model, dtype=dtype, use_kernels=False)
        super().__init__(setup, model.to(setup.device), setup.threads)
        if setup.settings.get("compile"):  # on a GPU, this makes `generate` compile its steps
            model.generation_config.cache_implementation = "static"
            self._pad_to = _COMPILED_LENGTH


class Optimum(_Transformers):
    def __init__(self, setup: Setup) -> None:
        import onnxruntime
        import optimum.onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads
        options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
        loader = getattr(optimum.onnxruntime, f"ORTModelFor{_kind(setup)}")
        # With more than one, torch's idle threads spin on the cores that ONNX Runtime needs.
        super().__init__(setup, loader.from_pretrained(setup.folder, session_options=options), 1)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        return [_export(setup, python, "onnx")]


class OpenVino(_Transformers):
    def __init__(self, setup: Setup) -> None:
        import optimum.intel

        config = {"INFERENCE_NUM_THREADS": setup.threads, "PERFORMANCE_HINT": "LATENCY"}
        if setup.precision == "fp32":
            config |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        loader = getattr(optimum.intel, f"OVModelFor{_kind(setup)}")
        super().__init__(setup, loader.from_pretrained(setup.folder, ov_config=config), 1)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        return [[*_export(setup, python, "openvino"), "--weight-format", setup.precision]]


def _in_sorted_batches[T](texts: list[str], of_batch: Callable[[list[int]], list[T]]) -> list[T]:
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    results: dict[int, T] = {}
    for start in range(0, len(order), BULK_BATCH):
        indices = order[start : start + BULK_BATCH]
        results.update(zip(indices, of_batch(indices), strict=True))
    return [results[index] for index in range(len(texts))]


def _kind(setup: Setup) -> str:
    return "Seq2SeqLM" if has_encoder(setup.model) else "CausalLM"


def _export(setup: Setup, python: str, target: str) -> Command:
    task = ("text2text" if has_encoder(setup.model) else "text") + "-generation-with-past"
    command = [python, "-m", "optimum.commands.optimum_cli", "export", target]
    return [*command, "-m", setup.model, setup.folder, "--task", task]
