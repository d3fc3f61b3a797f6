"""How much work goes into one batch, and into one run of a graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from runtime.core.request import Request

MAX_SEQUENCES = 128  # beams and samples included
TOKENS_PER_RUN = 1024  # enough to keep the cores busy; more only takes memory
_CACHE_BUDGET = 1 << 30
_TYPICAL_OUTPUT = 64
_COST_OF_A_RUN = 32  # in tokens of padding


class Sharing(NamedTuple):
    """Which rows may be in one run."""

    slack: float = 0  # the share of padding that is free; on the CPU, it costs as any token does
    allows: Callable[[int, int], bool] = lambda *lengths: True


PADDED = Sharing(slack=0.25)
# Rounding activations to bytes magnifies a change in the last bit until it can change a token.
# Attention sums in another order for one new token than for more, and so does the 4-bit kernel for
# one row. So these keep each request on the path that it would take alone.
ALIKE = Sharing(allows=lambda one, other: (one == 1) == (other == 1))
NONE = Sharing(allows=lambda *lengths: False)


def sharing(provider: str, precision: str) -> Sharing:
    if provider != "cpu":
        return PADDED
    return {"int8": ALIKE, "int4": NONE}.get(precision, Sharing())


def room(
    running: Sequence[Request], waiting: Sequence[Request], slot_bytes: int, batches: int = 1
) -> int:
    """How many of `waiting` fit beside `running`, in one of `batches` that run side by side."""
    most, budget = MAX_SEQUENCES // min(batches, 2), _CACHE_BUDGET // batches
    sequences = longest = 0
    for count, request in enumerate([*running, *waiting], 1):
        width = request.options.width
        sequences += width
        longest = max(longest, request.size + width * _TYPICAL_OUTPUT)
        full = sequences > most or count * longest * slot_bytes > budget
        if full and count > max(1, len(running)):
            joining = count - 1 - len(running)
            # Reading a few inputs at once costs much less than reading each alone.
            return joining if joining >= len(running) // 16 else 0
    return len(waiting)


def runs(
    lengths: Sequence[int], sharing: Sharing = PADDED, most: int = TOKENS_PER_RUN
) -> Iterator[range]:
    """Cut rows into runs of neighbours. A length of 0 is left out."""
    start = longest = total = 0
    for row, length in enumerate(lengths):
        padded = (row + 1 - start) * max(longest, length)
        fits = padded <= min(most, (1 + sharing.slack) * (total + length) + _COST_OF_A_RUN)
        if total and not (length and fits and sharing.allows(longest, length)):
            yield range(start, row)
            longest = total = 0
        if not total:
            start = row
        longest, total = max(longest, length), total + length
    if total:
        yield range(start, len(lengths))
