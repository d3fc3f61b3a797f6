"""Temperature, top-k, top-p and min-p, and repeatable draws from what they leave."""

import secrets

import numpy as np
import xxhash

from runtime.core.arrays import Array, log_sum_exp
from runtime.core.options import as_list
from runtime.core.request import Request
from runtime.decoding.logits_processors import Choices

_CHUNK = 1 << 14  # tokens at a time, which stay in the processor's cache


class Sampler:
    """Draws by the Gumbel-max trick, with noise that is a hash of (seed, input, place, token).

    A draw has no state, so it does not depend on the batch, and the draft model can foresee it.
    """

    def __init__(self, request: Request) -> None:
        options = self._options = request.options
        seed = secrets.randbits(64) if options.seed is None else options.seed
        key = xxhash.xxh3_64(repr((seed, request.source, request.prompt)).encode())
        for array in request.features.inputs.values() if request.features else ():
            key.update(array.tobytes())
        self._key = key.intdigest()
        ends = max(1, len(as_list(options.eos_token_id)))
        self._least = 1 if options.num_beams == 1 else 1 + ends  # a beam must be able to go on
        self.count = max(options.top_k, self._least) if options.top_k else None

    def narrow(self, choices: Choices) -> Choices:
        """Apply temperature, top-p and min-p to the best `count` choices."""
        options, (ids, values) = self._options, choices
        if not len(ids):
            return choices
        raw, values = values, np.divide(values, options.temperature, dtype=np.float64)
        if options.top_p < 1 or options.min_p:
            rising = np.divide(np.sort(raw), options.temperature, dtype=np.float64)
            weights = rising - rising[-1]
            below = np.cumsum(np.exp(weights, out=weights))
            dropped = max(
                int(np.searchsorted(below, (1 - options.top_p) * below[-1], side="right")),
                int(np.searchsorted(weights, options.min_p or 0)),
            )
            kept = values >= rising[max(0, min(dropped, len(rising) - self._least))]
            ids, values = ids[kept], values[kept]
        return ids, values - log_sum_exp(values) if options.renormalize_logits else values

    def noise(self, ids: Array, position: int, lane: int) -> Array:
        """Standard Gumbel noise for each token."""
        place = xxhash.xxh3_64_intdigest(f"{position} {lane}".encode(), self._key)
        noise = np.empty(len(ids))
        for start in range(0, len(ids), _CHUNK):
            _gumbel(ids[start : start + _CHUNK], place, noise[start : start + _CHUNK])
        return noise


def _gumbel(ids: Array, place: int, out: Array) -> None:
    """By SplitMix64, with the token id as its counter."""
    bits = ids.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(place)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    bits >>= np.uint64(12)
    np.add(bits.view(np.int64), 0.5, out=out)
    out *= 2.0**-52
    for _ in range(2):
        np.negative(np.log(out, out=out), out=out)
