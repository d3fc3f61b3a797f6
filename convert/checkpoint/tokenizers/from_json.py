"""A transformers tokenizer that runs a checkpoint's tokenizer.json as it is written."""

from pathlib import Path
from typing import Any

import transformers

_USUAL_ROLES = {f"{role}_token": f"<{role}>" for role in ("pad", "unk")} | {
    "bos_token": "<s>",
    "eos_token": "</s>",
}


def from_tokenizer_json(folder: Path, rebuilt: Any | None, vocab_size: int) -> Any:
    """`rebuilt` is the model's own class, which knows the special tokens that no file names."""
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    vocabulary = tokenizer.get_vocab()
    for role, token in (_USUAL_ROLES if rebuilt is None else rebuilt.special_tokens_map).items():
        if role not in tokenizer.special_tokens_map and token in vocabulary:
            tokenizer.add_special_tokens({role: token})
    if rebuilt is not None:  # such as T5's sentinels, which `extra_ids` only counts
        known = tokenizer.added_tokens_encoder
        added = sorted(rebuilt.added_tokens_decoder.items())
        tokenizer.add_tokens([x for id, x in added if id < vocab_size and x.content not in known])
    return tokenizer
