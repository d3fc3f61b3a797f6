"""Finding where a sequence's last tokens occurred before."""

from collections.abc import Iterator


def earlier_ends(history: tuple[int, ...], length: int, start: int = 0) -> Iterator[int]:
    """The place after each earlier run, from `start` on, of a history's last `length` tokens."""
    end, last, at = history[-length:], len(history) - 1, start + length - 2
    while at < last and (at := history.index(history[-1], at + 1)) < last:
        if history[at + 1 - length : at + 1] == end:
            yield at + 1
