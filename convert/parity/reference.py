"""Eager transformers' answers. They are recorded first, so both models are never in memory."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
import transformers

from convert.case import Case, source_inputs
from convert.checkpoint.source import Checkpoint
from convert.errors import reading
from runtime.backends.fast.kv_cache import cache_names
from runtime.core.arrays import Array, pad_right
from runtime.core.options import as_list

_PREFILL_CHUNK = 512  # eager attention takes memory by the square of a pass's tokens
# These choose how transformers computes and what it returns, and never the tokens.
_PLAIN_GENERATION = {
    "use_cache": True,
    "cache_implementation": None,
    "prompt_lookup_num_tokens": None,
    "prefill_chunk_size": None,
    "low_memory": None,
}


@dataclass(frozen=True)
class Generation:
    prompt: Any  # token ids, or audio
    options: dict[str, Any]
    tokens: list[int]
    step_scores: list[Array]  # greedy: each step's processed logits, to tell a tie from a fault
    score: float | None  # beams: the winner's


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = checkpoint.eager_model().eval()
        self.model.config.return_dict = True
        self._has_encoder = self.model.config.is_encoder_decoder
        generation = self.model.generation_config
        vars(generation).update(_PLAIN_GENERATION)
        starts = (generation.decoder_start_token_id, generation.bos_token_id)
        if self._has_encoder and starts == (None, None):  # transformers could not generate at all
            start = checkpoint.decoding_defaults().get("decoder_start_token_id")
            generation.decoder_start_token_id = start

    @property
    def reach(self) -> int:
        """The distance at which attention changes: a sliding window, or T5's last bucket."""
        return _reach(self.model.config)

    @torch.no_grad()
    def tensors(self, case: Case, scored: list[int]) -> dict[str, Array]:
        """Every tensor that a graph gives out, with the logits at the `scored` positions."""
        cache = self._new_cache()
        output = self._forward(case, cache=cache, use_cache=True)
        found = {}
        caches = {"present": cache}
        if self._has_encoder:
            found["last_hidden_state"] = output.encoder_last_hidden_state[0]
            caches = {"cross": cache.cross_attention_cache, "present": cache.self_attention_cache}
        for prefix, part in caches.items():
            cached_tensors = [
                cached[0] for layer in part.layers for cached in (layer.keys, layer.values)
            ]
            found |= dict(zip(cache_names(prefix, len(part.layers)), cached_tensors, strict=True))
        found["logits"] = output.logits[0, scored]
        return {name: tensor.numpy() for name, tensor in found.items()}

    @torch.no_grad()
    def logits(self, cases: Sequence[Case]) -> list[torch.Tensor]:
        """At every position. One pass serves all, since a quantized model's is slow."""
        targets, mask = map(torch.from_numpy, pad_right([case.target for case in cases]))
        inputs = {"input_ids": targets, "attention_mask": mask}
        if self._has_encoder:
            inputs = _sources(cases) | {"decoder_input_ids": targets}
        logits = self.model(**inputs, use_cache=False).logits
        return [row[: len(case.target)].clone() for row, case in zip(logits, cases, strict=True)]

    @torch.no_grad()
    def last_logits(self, case: Case, count: int) -> torch.Tensor:
        """At the last positions of a case of any length."""
        cache, split = self._new_cache(), max(0, len(case.target) - count)
        for start in range(0, split, _PREFILL_CHUNK):
            chunk = case.target[start : min(start + _PREFILL_CHUNK, split)]
            self._forward(case._replace(target=chunk), cache=cache, use_cache=True)
        rest = case._replace(target=case.target[split:])
        logits: torch.Tensor = self._forward(rest, cache=cache, use_cache=True).logits[0]
        return logits

    def outputs(self, sources: Sequence[list[int]], length: int) -> list[list[int]]:
        """An encoder-decoder's greedy outputs, from the start token up to the end token."""
        ends = as_list(self.model.generation_config.eos_token_id)
        options = {
            "num_beams": 1,
            "do_sample": False,
            "num_return_sequences": 1,
            "stop_strings": None,
        }
        rows = self._generate(
            **_padded(sources), max_new_tokens=length, **options
        ).sequences.tolist()
        return [[start, *takewhile(lambda token: token not in ends, rest)] for start, *rest in rows]

    def generate(self, prompt: Any, options: dict[str, Any]) -> Generation:
        output = self._generate(**_padded([prompt]), output_scores=True, **options)
        tokens = output.sequences[0, 1 if self._has_encoder else len(prompt) :].tolist()
        if options["num_beams"] > 1:
            return Generation(prompt, options, tokens, [], float(output.sequences_scores[0]))
        return Generation(
            prompt, options, tokens, [step[0].numpy() for step in output.scores], None
        )

    def _generate(self, **arguments: Any) -> Any:
        with reading("the generation settings with transformers"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as that min_length cannot be met in so few steps
            return self.model.generate(
                cache=self._new_cache(), return_dict_in_generate=True, **arguments
            )

    def _forward(self, case: Case, **more: Any) -> Any:
        target = torch.tensor([case.target])
        if not self._has_encoder:
            return self.model(input_ids=target, **more)
        return self.model(**_sources([case]), decoder_input_ids=target, **more)

    def _new_cache(self) -> Any:
        """Unlike the model's own, it keeps tokens beyond a window, and fits any decoder's depth."""
        own = transformers.DynamicCache()
        if self._has_encoder:
            return transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        return own


def _reach(config: Any) -> int:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None
    parts = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    own = window or getattr(config, "relative_attention_max_distance", None) or 0
    return max([own, *map(_reach, parts)])


def _sources(cases: Sequence[Case]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in source_inputs(cases).items()}


def _padded(rows: Sequence[list[int]]) -> dict[str, torch.Tensor]:
    ids, mask = pad_right(rows)
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
