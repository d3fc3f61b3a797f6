"""Which rows share a forward pass, and how a long row is cut into chunks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from runtime.bundle.manifest import Network
from runtime.core.step import BatchInvariance

TOKENS_PER_PASS = 1024  # enough to keep the cores busy; more only takes memory
FREE_PADDING = 0.25  # the share of padding that is worth a larger pass, on a GPU
INT8_CACHE_NARROW = 8  # tokens in a row, up to which attention reads an int8 KV cache as it is
_COST_OF_A_PASS = 32  # in tokens of padding


def batch_invariance(provider: str, precision: str, network: Network) -> BatchInvariance:
    if (provider, precision) != ("cpu", "int8"):
        return BatchInvariance()
    widths = {INT8_CACHE_NARROW if cache.dtype == "int8" else 1 for cache in network.caches}
    return BatchInvariance(tuple(sorted(widths)))


def group_rows(
    lengths: Sequence[int], most: int, invariance: BatchInvariance, free_padding: float
) -> Iterator[range]:
    """Neighbouring rows for each pass, with up to `most` tokens once they are padded.

    A row of length 0 is left out, and one that is longer than `most` is alone.
    """
    start = longest = total = 0
    for row, length in enumerate(lengths):
        padded = (row + 1 - start) * max(longest, length)
        fits = padded <= min(most, (1 + free_padding) * (total + length) + _COST_OF_A_PASS)
        if total and not (length and fits and invariance.may_share_a_pass(longest, length)):
            yield range(start, row)
            longest = total = 0
        if not total:
            start = row
        longest, total = max(longest, length), total + length
    if total:
        yield range(start, len(lengths))


def chunks(length: int, most: int) -> list[slice]:
    """Even chunks. If there are several, each has at least half of `most` tokens."""
    count = -(-length // most)
    return [slice(*ends) for ends in pairwise(length * at // count for at in range(count + 1))]
