"""`make parity`: convert and check the catalog's models, or one of the user's own."""

import subprocess
import sys
import tomllib
from pathlib import Path

from runtime.bundle.manifest import MANIFEST

_TERCET = (sys.executable, "-c", "from convert.cli import main; main()")


def check(source: str, family: str = "auto") -> int:
    """Each in a process of its own, which gives its memory back. Returns the exit status."""
    is_bundle = (Path(source) / MANIFEST).is_file()
    arguments = ["parity", source] if is_bundle else ["convert", family, source, "--force"]
    return subprocess.run([*_TERCET, *arguments]).returncode


def main(catalog: str, *own: str) -> None:
    models = [{"source": source} for source in own]
    models = models or tomllib.loads(Path(catalog).read_text(encoding="utf-8"))["model"]
    statuses = {model["source"]: check(**model) for model in models}
    print()
    for source, status in statuses.items():
        print(f"{('passed', 'DRIFT ', 'ERROR ')[min(abs(status), 2)]}  {source}")
    sys.exit(max(map(abs, statuses.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
