"""Tiny random checkpoints of every family."""

import torch
import transformers

from tests.support import tokenizers

_T5 = {
    "d_model": 32,
    "d_kv": 8,
    "num_heads": 3,  # so the head size is not width / heads
    "d_ff": 48,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
_T5_V11 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_BART = _IDS | {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 600,
    "decoder_start_token_id": 2,
    "forced_eos_token_id": None,
}
_SCALED = _BART | {"scale_embedding": True}
_LLAMA = _IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
}
_GPT2 = _IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 600}


def _rope(kind, **settings):
    return _LLAMA | {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_ALTERNATING = ["full_attention", "sliding_attention"]
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 150}

# name: (model_type, config, tokenizer)
KINDS = {
    "t5": ("t5", _T5, tokenizers.t5),
    "t5-v1.1": ("t5", _T5_V11, tokenizers.t5),
    "t5-deep-encoder": ("t5", _T5 | {"num_layers": 3, "num_decoder_layers": 1}, tokenizers.t5),
    "t5-deep-decoder": ("t5", _T5 | {"num_layers": 1, "num_decoder_layers": 3}, tokenizers.t5),
    "t5-odd-heads": ("t5", _T5 | {"d_kv": 5, "feed_forward_proj": "gated-silu"}, tokenizers.t5),
    "mt5": ("mt5", _T5_V11, tokenizers.t5),
    "umt5": ("umt5", _T5_V11 | {"num_layers": 3}, tokenizers.t5),
    "byt5": ("t5", _T5_V11, tokenizers.byt5),
    "bart": ("bart", _BART, tokenizers.bart),
    "mbart": ("mbart", _SCALED, tokenizers.bart),
    "marian": (
        "marian",
        _SCALED | {"activation_function": "swish", "decoder_start_token_id": 1},
        lambda folder: tokenizers.marian(folder, tags=()),
    ),
    "m2m_100": ("m2m_100", _SCALED, tokenizers.bart),
    "pegasus": ("pegasus", _SCALED | {"decoder_start_token_id": 0}, tokenizers.bart),
    "blenderbot": ("blenderbot", _SCALED | {"encoder_no_repeat_ngram_size": 3}, tokenizers.bart),
    "llama": ("llama", _LLAMA | {"bos_token_id": 1, "pad_token_id": None}, tokenizers.llama),
    "llama-biased": (
        "llama",
        _LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
        tokenizers.byte_level,
    ),
    "llama-linear": ("llama", _rope("linear", factor=4.0), tokenizers.byte_level),
    "llama3": (
        "llama",
        _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH),
        tokenizers.byte_level,
    ),
    "llama-yarn": ("llama", _rope("yarn", **_STRETCH) | {"head_dim": 16}, tokenizers.byte_level),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 7}, tokenizers.byte_level),
    "ministral": (
        "ministral",
        _LLAMA | {"head_dim": 8, "sliding_window": 6, "layer_types": _ALTERNATING},
        tokenizers.byte_level,
    ),
    "qwen2": (
        "qwen2",
        _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        tokenizers.byte_level,
    ),
    "qwen3": (
        "qwen3",
        _LLAMA | {"head_dim": 16, "tie_word_embeddings": True},
        tokenizers.byte_level,
    ),
    "gpt2": ("gpt2", _GPT2, tokenizers.byte_level),
    "gpt2-rescaled": (
        "gpt2",
        _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40},
        tokenizers.byte_level,
    ),
}


def randomise(model, seed=0):
    """Every parameter, norms and biases too: a default tiny model repeats one token."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                noise = torch.randn(tensor.shape, generator=generator)
                if name.endswith("decoder.layer_norm.weight"):  # or a tied head echoes its input
                    tensor.copy_(noise)
                elif tensor.ndim == 1:
                    tensor.copy_(0.2 * noise + name.endswith("weight"))
                elif "relative_attention_bias" in name or "embed_positions" in name:
                    tensor.copy_(noise)
                elif name.endswith("out_proj.weight"):  # or attention drowns out the token
                    tensor.copy_(0.06 * noise)
                elif name.endswith("fc2.weight"):  # or ReLU's mean does
                    tensor.copy_(0.3 * (noise - noise.mean(1, keepdim=True)))
                elif any(part in name for part in ("shared", "embed", "wte", "wpe")):
                    tensor.copy_(0.3 * noise)
                else:
                    tensor.copy_(noise * (0.12 if name.endswith(".q.weight") else 0.3))
            elif name == "final_logits_bias":
                tensor.copy_(0.5 * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def from_config(config, seed=0):
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    return randomise(auto.from_config(config, attn_implementation="eager"), seed)


def build(kind, folder, tokenizer=None, seed=0, **changes):
    """A model and its tokenizer. Only the tokenizer is saved in `folder`."""
    model_type, settings, make_tokenizer = KINDS[kind]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = (tokenizer or make_tokenizer)(folder)
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(tokenizer)} | settings | changes
    model = from_config(transformers.AutoConfig.for_model(model_type, **settings), seed)
    if model_type.endswith("t5") and settings.get("tie_word_embeddings") is False:
        # transformers 5 ties every T5, and then leaves apart a head that differs in the file.
        noise = torch.randn(
            model.shared.weight.shape, generator=torch.Generator().manual_seed(seed + 1)
        )
        model.lm_head.weight = torch.nn.Parameter(0.3 * noise)
    return model, tokenizer
