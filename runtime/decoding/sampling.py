"""Temperature, top-k, top-p and min-p, and repeatable draws from what they leave."""

import secrets

import numpy as np
import xxhash

from runtime.backends.step import Array, log_sum_exp
from runtime.decoding.filters import Choices
from runtime.decoding.options import as_list
from runtime.request import Request


class Sampler:
    """Draws by the Gumbel-max trick, with noise that is a hash of (seed, input, place, token).

    Having no state, a draw is the same whatever else is in the batch, and a draft can foresee it.
    """

    def __init__(self, request: Request) -> None:
        options = self._options = request.options
        seed = secrets.randbits(64) if options.seed is None else options.seed
        self._key = xxhash.xxh3_64_intdigest(repr((seed, request.source, request.prompt)).encode())
        ends = max(1, len(as_list(options.eos_token_id)))
        self._least = 1 if options.num_beams == 1 else 1 + ends  # a beam must be able to go on
        self.count = max(options.top_k, self._least) if options.top_k else None

    def narrow(self, choices: Choices) -> Choices:
        """Apply temperature, top-p and min-p to the best `count` choices."""
        options, (ids, values) = self._options, choices
        if not len(ids):
            return choices
        values = values.astype(np.float64) / options.temperature
        if options.top_p < 1 or options.min_p:
            rising = np.sort(values)
            weights = np.exp(rising - rising[-1])
            below = np.cumsum(weights)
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
        # SplitMix64, with the token id as its counter.
        bits = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(place)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (((bits ^ (bits >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52
        return np.asarray(-np.log(-np.log(uniform)))
