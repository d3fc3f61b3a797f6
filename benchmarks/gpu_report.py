"""The GPU check's report, which is printed and written to a file as it grows."""

import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import LOG, ROOT

_LOG_LINES = 60  # of the engines' output, after a failure


class Report:
    def __init__(self, path: Path) -> None:
        for file in (path, LOG):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
        self._path = path
        self._start = time.monotonic()
        self._failed: list[str] = []
        self._lock = threading.Lock()

    def add(self, title: str, text: str) -> None:
        section = f"## {title} (at {time.monotonic() - self._start:.0f} s)\n{text.rstrip()}\n"
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            print(section, file=file)
            print(section, flush=True)

    def run(self, title: str, command: Sequence[str]) -> bool:
        """Add a command's output, and say whether it passed."""
        with self.part(title):
            run = subprocess.run(
                command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            self.add(title, run.stdout)
            if run.returncode:
                self._failed.append(title)
        return title not in self._failed

    @contextmanager
    def part(self, title: str) -> Iterator[None]:
        """A failure inside is recorded, and the check goes on."""
        try:
            yield
        except Exception as error:
            self._failed.append(title)
            log = LOG.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
            self.add(f"{title} failed", "\n".join([repr(error), *log]))

    def finish(self) -> int:
        """The exit status."""
        self.add("Result", "\n".join(f"Failed: {x}" for x in self._failed) or "All passed.")
        print(f"The report is in {self._path}.")
        return int(bool(self._failed))
