"""The int8 KV cache: a scale for each channel of the keys and values, and what it loses."""

import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from convert.case import Case
from convert.network.architecture import Architecture, Attention, Stack
from convert.quantize.observed import CacheHook, ObservedOps
from convert.quantize.plan import CacheScales

_HEADROOM = 1.25  # other inputs reach further than the samples do
_RANDOM_TOKENS = 256
_HEAD_SIZE_MULTIPLE = 8  # that the CPU's kernel takes

Scales = dict[str, CacheScales]  # by the name of an attention's output layer


def can_quantize_cache(architecture: Architecture) -> bool:
    is_grouped = any(x.heads != x.kv_heads for x in architecture.cross_attentions)
    sizes = (x.head_size for x in _cached(architecture))
    return not is_grouped and all(size % _HEAD_SIZE_MULTIPLE == 0 for size in sizes)


def fit_cache(architecture: Architecture, cases: Sequence[Case], most_loss: float) -> Scales:
    """Scales for both KV caches, for cross-attention's alone, or for neither.

    The choice is the first that adds at most `most_loss` to the KL divergence per token.
    """
    peaks: dict[Attention, Tensor] = {}  # [keys or values, heads, head size]
    rotated = {layer.self_attention for layer in architecture.decoder.layers}
    rotated = rotated if architecture.decoder.rotary else set()

    def measure(attention: Attention, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        reach = _at_any_angle(key) if attention in rotated else key.abs()
        found = torch.stack([reach, value.abs()]).amax((1, 3))
        peaks[attention] = torch.maximum(found, peaks.get(attention, found))
        return key, value

    _log_probs(architecture, [_random_case(architecture, cases[0])], measure)
    exact = _log_probs(architecture, cases, measure)
    for chosen in filter(None, (_cached(architecture), architecture.cross_attentions)):
        scales = {attention.output.name: _scales(peaks[attention]) for attention in chosen}
        ours = _log_probs(architecture, cases, partial(_round_cache, scales))
        if ours.neg_().add_(exact).mul_(exact.exp()).nansum(-1).mean() <= most_loss:
            return scales
    return {}


def _round_cache(
    scales: Scales, attention: Attention, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    if (own := scales.get(attention.output.name)) is None:
        return key, value
    return _rounded(key, own.keys), _rounded(value, own.values)


def _scales(peaks: Tensor) -> CacheScales:
    # A channel that the samples left quiet may be as loud as its neighbours on other text.
    peaks = torch.maximum(peaks, peaks.median(-1, keepdim=True).values).clamp(min=1e-12)
    return CacheScales(*(_HEADROOM * peaks / 127))


def _at_any_angle(key: Tensor) -> Tensor:
    """Rotary embeddings turn pairs of channels, so at some position each has the pair's length."""
    return torch.hypot(*key.chunk(2, -1)).repeat(1, 1, 1, 2)


def _rounded(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales[:, None]).round_().clamp_(-128, 127).mul_(scales[:, None])


def _random_case(architecture: Architecture, like: Case) -> Case:
    """Tokens from all over the vocabulary, which no sample has. Any audio stays as it is."""
    rng = random.Random(0)

    def tokens(stack: Stack) -> list[int]:
        count = min(_RANDOM_TOKENS, stack.max_positions or _RANDOM_TOKENS)
        return rng.choices(range(stack.table.shape[0]), k=count)

    source = tokens(architecture.stacks[0]) if like.source else []
    return like._replace(source=source, target=tokens(architecture.decoder))


def _cached(architecture: Architecture) -> list[Attention]:
    own = [layer.self_attention for layer in architecture.decoder.layers]
    return [*own, *architecture.cross_attentions]


def _log_probs(architecture: Architecture, cases: Sequence[Case], hook: CacheHook) -> Tensor:
    """[tokens, vocabulary], for all the cases' targets, with `hook` on what the decoder caches."""
    cached = set(_cached(architecture))
    ops = ObservedOps(cache=lambda x, *tensors: hook(x, *tensors) if x in cached else tensors)
    logits = zip(ops.logits(architecture, cases), cases, strict=True)
    return torch.cat([own[: len(case.target)].log_softmax(-1) for own, case in logits])
