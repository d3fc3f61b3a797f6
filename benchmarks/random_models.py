"""Checkpoints of real sizes with random weights, for timing without a download."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.rows import OWN_CORPUS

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


def save_random(size: str, folder: Path) -> Path:
    if not (folder / "generation_config.json").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**SIZES[size], pad_token_id=0, eos_token_id=1)
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        save_tokenizer(config.vocab_size, folder)
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
        decoder = model.get_decoder()
        # Or the tied head would only echo each token, and any engine would agree with any other.
        (getattr(decoder, "final_layer_norm", None) or decoder.norm).weight.data.normal_()
        model.save_pretrained(folder)
    return folder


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
