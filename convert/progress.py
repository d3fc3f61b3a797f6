"""Showing a conversion's stages on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from runtime.commands.console import say


class Progress:
    def __init__(self, stages: int, quiet: bool) -> None:
        self._stages = stages
        self._quiet = quiet
        self._done = 0

    @contextmanager
    def stage(self, title: str, unit: str = "") -> Iterator[Callable[[int], object]]:
        """Yields a function that counts work. A terminal shows the count as it grows."""
        self._done += 1
        label, start = f"[{self._done}/{self._stages}] {title}", time.perf_counter()
        hidden = self._quiet or not sys.stderr.isatty()
        counter = "{desc}: {n_fmt} {unit} [{elapsed}]" if unit else "{desc}"
        with tqdm(
            desc=label,
            unit=unit,
            unit_scale=unit == "B",
            bar_format=counter,
            leave=False,
            disable=hidden,
        ) as bar:
            yield bar.update
        self.note(f"{label} ({time.perf_counter() - start:.1f} s)")

    def note(self, message: str) -> None:
        if not self._quiet:
            say(message)
