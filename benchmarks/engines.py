"""Each engine behind one call: texts in, texts out. Peers run this in their own environments."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Options = dict[str, Any]
Generate = Callable[[list[str], Options], list[str]]

_BULK_BATCH = 32


@dataclass(frozen=True)
class Setup:
    engine: str
    model: str
    precision: str
    folder: str  # where its converted model is kept
    threads: int
    device: str = "cpu"
    settings: Options = field(default_factory=dict)
    code: str = ""  # the folder that holds another commit of Tercet, for the engine "commit"
    without: tuple[str, ...] = ()  # the optimisations that Tercet switches off


def export_command(setup: Setup) -> list[str]:
    """The engine's own way to convert the model, as arguments for `python -m`."""
    model, folder, precision = setup.model, setup.folder, setup.precision
    if setup.engine in ("tercet", "commit"):
        flags = [f"--{name}={value}" for name, value in setup.settings.items()]
        command = ["convert", "auto", model, "-o", folder, "--precision", precision, *flags]
    elif setup.engine == "optimum":
        command = ["optimum.commands.optimum_cli", "export", "onnx", "-m", model, folder]
        command += ["--task", _task(model)]
    elif setup.engine == "openvino":
        command = ["optimum.commands.optimum_cli", "export", "openvino", "-m", model, folder]
        command += ["--task", _task(model), "--weight-format", precision]
    elif setup.engine == "ctranslate2":
        command = ["ctranslate2.converters.transformers", "--model", model, "--output_dir", folder]
        command += ["--quantization", "float32"]
    else:
        source = "-i" if Path(model).is_dir() else "-m"
        command = ["onnxruntime_genai.models.builder", source, model, "-o", folder, "-e", "cpu"]
        command += ["-p", precision, "-c", f"{folder}.cache", "--extra_options", "hf_token=false"]
    return command


class Tercet:
    def __init__(self, setup: Setup) -> None:
        from runtime.bundle.folder import Bundle
        from runtime.core.optimizations import Optimizations
        from runtime.loading import load_unverified

        switches = Optimizations(**dict.fromkeys(setup.without, False))
        bundle = Bundle.open(setup.folder)
        self._model = load_unverified(bundle, setup.device, setup.threads, None, switches)

    def __call__(self, texts: list[str], options: Options) -> list[str]:
        # As the peers decode, so that texts can be compared.
        return list(self._model.generate(texts, skip_special_tokens=True, **options))

    def forget(self) -> None:
        """Empty the prefix cache, which would otherwise hold the last round's inputs."""
        self._model.scheduler.backend.expire(0)


def tercet(setup: Setup) -> Generate:
    return Tercet(setup)


def commit(setup: Setup) -> Generate:
    """Another commit of Tercet."""
    sys.path.insert(0, setup.code)
    import runtime

    assert Path(runtime.__file__).is_relative_to(setup.code)
    if (Path(setup.code) / "runtime/core/optimizations.py").exists():
        return Tercet(setup)
    model = runtime.load(setup.folder, setup.device, setup.threads)
    # Version 0.1.0 always skips special tokens, and has no option for it.
    skipping = {} if runtime.__version__ == "0.1.0" else {"skip_special_tokens": True}
    return lambda texts, options: model.generate(texts, **skipping, **options)


def eager(setup: Setup) -> Generate:
    import transformers

    kind = "Seq2SeqLM" if _has_encoder(setup.model) else "CausalLM"
    dtype = "float16" if setup.precision == "fp16" else "float32"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        setup.model, dtype=dtype, use_kernels=False
    )
    return _through_generate(setup, model.to(setup.device))


def optimum(setup: Setup) -> Generate:
    import onnxruntime
    import optimum.onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads
    options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    kind = "Seq2SeqLM" if _has_encoder(setup.model) else "CausalLM"
    loader = getattr(optimum.onnxruntime, f"ORTModelFor{kind}")
    # With more than one, torch's idle threads spin on the cores that ONNX Runtime needs.
    return _through_generate(
        setup, loader.from_pretrained(setup.folder, session_options=options), 1
    )


def openvino(setup: Setup) -> Generate:
    import optimum.intel

    config = {"INFERENCE_NUM_THREADS": setup.threads, "PERFORMANCE_HINT": "LATENCY"}
    if setup.precision == "fp32":
        config |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    kind = "Seq2SeqLM" if _has_encoder(setup.model) else "CausalLM"
    loader = getattr(optimum.intel, f"OVModelFor{kind}")
    return _through_generate(setup, loader.from_pretrained(setup.folder, ov_config=config), 1)


def ctranslate2(setup: Setup) -> Generate:
    import ctranslate2
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model)
    defaults = transformers.GenerationConfig.from_pretrained(setup.model).to_diff_dict()
    has_encoder = _has_encoder(setup.model)
    model = (ctranslate2.Translator if has_encoder else ctranslate2.Generator)(
        setup.folder,
        setup.device,
        compute_type={"fp32": "float32", "fp16": "float16"}.get(setup.precision, setup.precision),
        inter_threads=setup.settings.get("workers", 1),
        intra_threads=setup.settings.get("threads", setup.threads),
    )

    def generate(texts: list[str], options: Options) -> list[str]:
        options = defaults | options
        tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts)["input_ids"]]
        most = options.get("max_new_tokens") or options["max_length"] - 1
        least = options.get("min_new_tokens") or max(0, options.get("min_length", 0) - 1)
        shared = {
            "beam_size": options.get("num_beams", 1),
            "length_penalty": options.get("length_penalty", 1),
            "no_repeat_ngram_size": options.get("no_repeat_ngram_size", 0),
            "max_batch_size": setup.settings.get("batch", _BULK_BATCH),
        }
        if has_encoder:
            found = model.translate_batch(
                tokens, max_decoding_length=most, min_decoding_length=least, **shared
            )
            ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in found]
        else:
            found = model.generate_batch(
                tokens, max_length=most, min_length=least, include_prompt_in_result=False, **shared
            )
            ids = [result.sequences_ids[0] for result in found]
        return list(tokenizer.batch_decode(ids, skip_special_tokens=True))

    return generate


def genai(setup: Setup) -> Generate:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(setup.folder)
    session = f'{{"session_options": {{"intra_op_num_threads": {setup.threads}}}}}'
    config.overlay(f'{{"model": {{"decoder": {session}}}}}')
    model = onnxruntime_genai.Model(config)
    tokenizer = onnxruntime_genai.Tokenizer(model)

    def complete(text: str, options: Options) -> str:
        ids = tokenizer.encode(text)
        search = onnxruntime_genai.GeneratorParams(model)
        search.set_search_options(
            do_sample=False,
            max_length=len(ids) + options["max_new_tokens"],
            min_length=len(ids) + options.get("min_new_tokens", 0),
        )
        generator = onnxruntime_genai.Generator(model, search)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        return str(tokenizer.decode(generator.get_sequence(0)[len(ids) :]))

    return lambda texts, options: [complete(text, options) for text in texts]


ENGINES = {
    load.__name__: load for load in (tercet, commit, eager, optimum, openvino, ctranslate2, genai)
}


def _through_generate(setup: Setup, model: Any, torch_threads: int | None = None) -> Generate:
    import torch
    import transformers

    torch.set_num_threads(torch_threads or setup.threads)
    has_encoder = _has_encoder(setup.model)
    side = "right" if has_encoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(texts: list[str], options: Options) -> list[str]:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        outputs: dict[int, str] = {}
        for start in range(0, len(order), _BULK_BATCH):
            part = order[start : start + _BULK_BATCH]
            inputs = tokenizer([texts[index] for index in part], return_tensors="pt", padding=True)
            ids = model.generate(**inputs.to(setup.device), **options)
            new = ids if has_encoder else ids[:, inputs["input_ids"].shape[1] :]
            outputs.update(
                zip(part, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
            )
        return [outputs[index] for index in range(len(texts))]

    return generate


def _has_encoder(model: str) -> bool:
    import transformers

    return bool(transformers.AutoConfig.from_pretrained(model).is_encoder_decoder)


def _task(model: str) -> str:
    return ("text2text" if _has_encoder(model) else "text") + "-generation-with-past"
