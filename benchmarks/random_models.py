"""Checkpoints of real sizes with random weights, for timing models that are not at hand."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.rows import OWN_CORPUS, SMOL

_T5 = {"model_type": "t5", "decoder_start_token_id": 0}
_T5_V11 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}

SIZES: dict[str, dict[str, Any]] = {
    "t5-small": _T5,
    "flan-t5-base": _T5_V11 | {"d_model": 768, "num_layers": 12, "num_heads": 12},
    "mt5-small": _T5_V11 | {"vocab_size": 250_112, "d_ff": 1024, "num_layers": 8, "num_heads": 6},
    "SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}


def _translator(width: int, layers: int, vocab_size: int) -> dict[str, Any]:
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    stacks = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    return stacks | {"d_model": width, "vocab_size": vocab_size, "scale_embedding": True}


# With a real tokenizer, their last token is for padding.
DEPLOYED: dict[str, dict[str, Any]] = {
    "marian": _translator(512, 6, 58_101)
    | {"model_type": "marian", "activation_function": "swish", "decoder_start_token_id": 58_100},
    "nllb-600m": _translator(1024, 12, 256_206) | {"model_type": "m2m_100", "pad_token_id": 1},
    "llama-1b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
}


def save_random(size: str, folder: Path, real_tokenizer: bool = False) -> Path:
    """Only a real tokenizer, which llama.cpp's converter needs, has to be downloaded."""
    if (folder / "generation_config.json").exists():
        return folder
    if real_tokenizer:
        settings = _save_widened_tokenizer(DEPLOYED[size]["vocab_size"], folder) | DEPLOYED[size]
    else:
        settings = (SIZES | DEPLOYED)[size] | {"pad_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(**settings)
    if not real_tokenizer:
        save_tokenizer(config.vocab_size, folder)
    torch.manual_seed(0)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    # Or the tied head would only echo each token, and any engine would agree with any other.
    norms = [part for part in model.get_decoder().modules() if "Norm" in type(part).__name__]
    norms[-1].weight.data.normal_()
    model.to(torch.float32 if config.is_encoder_decoder else torch.bfloat16).save_pretrained(folder)
    return folder


def _save_widened_tokenizer(vocab_size: int, folder: Path) -> dict[str, Any]:
    """SmolLM2's, with numbered tokens that no text has. Returns the special tokens' settings."""
    spec = json.loads(transformers.AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), vocab_size - 1)}
    vocabulary["<pad>"] = vocab_size - 1
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(spec)),
        unk_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
    )
    tokenizer.save_pretrained(folder)
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: getattr(tokenizer, name) for name in names} | {"forced_eos_token_id": None}


def save_tokenizer(vocab_size: int, folder: Path) -> None:
    """One token for each word of the benchmark's own text, and numbered ones for the rest."""
    words = dict.fromkeys(
        ["<pad>", "</s>", "<unk>", *OWN_CORPUS.read_text(encoding="utf-8").split()]
    )
    pieces = [*words, *(f"w{index}" for index in range(vocab_size - len(words)))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
