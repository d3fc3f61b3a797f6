"""Tiny models of the text seq2seq architectures that have no description."""

import copy

import transformers

from tests.support import models, tokenizers

_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_T5 = _IDS | {"d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 48, "num_layers": 1}
_BART = _IDS | {
    "d_model": 32,
    "max_position_embeddings": 400,
    "forced_eos_token_id": None,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
_BERT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 400,
    "pad_token_id": 1,
    "vocab_size": 320,
}
_GEMMA = _BERT | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_SEAMLESS = _BART | {"hidden_size": 32}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}

# name: (model_type, config)
UNDESCRIBED = {
    "longt5": ("longt5", _T5 | {"local_radius": 5}),
    "longt5-global": (
        "longt5",
        _T5
        | {"local_radius": 5, "global_block_size": 4, "encoder_attention_type": "transient-global"},
    ),
    "t5gemma": ("t5gemma", _IDS | {"encoder": _GEMMA, "decoder": _GEMMA}),
    "bert2bert": (
        "encoder-decoder",
        _IDS
        | {
            "encoder": _BERT | {"model_type": "bert"},
            "decoder": _BERT
            | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        },
    ),
    "roberta2gpt2": (
        "encoder-decoder",
        _IDS
        | {
            "encoder": _BERT | {"model_type": "roberta", "hidden_size": 24},
            "decoder": {
                "model_type": "gpt2",
                "n_embd": 32,
                "n_layer": 1,
                "n_head": 4,
                "vocab_size": 320,
                "is_decoder": True,
                "add_cross_attention": True,
            },
        },
    ),
    "bigbird_pegasus": ("bigbird_pegasus", _BART | {"block_size": 4, "num_random_blocks": 2}),
    "bigbird_pegasus-full": ("bigbird_pegasus", _BART | {"attention_type": "original_full"}),
    "blenderbot-small": ("blenderbot-small", _BART),
    "fsmt": ("fsmt", _BART | {"src_vocab_size": 320, "tgt_vocab_size": 320}),
    "led": ("led", _BART | {"attention_window": 8, "max_encoder_position_embeddings": 400}),
    "mvp": ("mvp", _BART),
    "nllb-moe": (
        "nllb-moe",
        _BART | {"num_experts": 4, "encoder_sparse_step": 1, "decoder_sparse_step": 1},
    ),
    "pegasus_x": ("pegasus_x", _BART | {"block_size": 8, "num_global_tokens": 4}),
    "plbart": ("plbart", _BART),
    "prophetnet": (
        "prophetnet",
        _IDS
        | {
            "hidden_size": 32,
            "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48,
            "num_encoder_layers": 1,
            "num_decoder_layers": 1,
            "num_encoder_attention_heads": 4,
            "num_decoder_attention_heads": 4,
        },
    ),
    "seamless_m4t": ("seamless_m4t", _SEAMLESS),
    "seamless_m4t_v2": ("seamless_m4t_v2", _SEAMLESS),
    "switch_transformers": (
        "switch_transformers",
        _T5
        | {
            "num_layers": 2,
            "num_decoder_layers": 2,
            "num_experts": 4,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    "t5gemma2": (
        "t5gemma2",
        _IDS
        | {
            "encoder": {"text_config": _GEMMA, "vision_config": _VISION, "mm_tokens_per_image": 4},
            "decoder": _GEMMA,
        },
    ),
}


def build(name, folder):
    model_type, settings = UNDESCRIBED[name]
    folder.mkdir(parents=True)
    tokenizer = tokenizers.bart(folder)
    tokenizer.save_pretrained(folder)
    settings = copy.deepcopy({"vocab_size": len(tokenizer)} | settings)
    model = models.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.generation_config.update(**_IDS)
    return model, tokenizer, folder
