"""Engines' environments, converted models and worker processes."""

import hashlib
import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engines import Options, Setup

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models/bench"
LOG = MODELS / "engines.log"


def python_for(engine: str) -> Path:
    """A peer's interpreter, installed on first use from its dependency group."""
    if engine in ("tercet", "eager"):
        return Path(sys.executable)
    folder = ROOT / ".peers" / engine
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))[
        "dependency-groups"
    ]
    wanted = [f"torch=={metadata.version('torch').partition('+')[0]}", *groups[engine]]
    stamp = folder / "installed.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != wanted:
        print(f"Installing {engine} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        # No text model uses it, and transformers cannot start if it does not match torch's build.
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"])
        stamp.write_text(json.dumps(wanted))
    return python


def command(action: str, setup: Setup) -> list[str]:
    python = python_for(setup.engine)
    return [str(python), "-m", "benchmarks.worker", action, json.dumps(asdict(setup))]


def converted(setup: Setup) -> Setup:
    """The setup with its model's folder, which is made if need be."""
    if setup.engine == "eager":
        return setup
    parts = [Path(setup.model).name]
    if setup.engine != "ctranslate2":  # which quantizes as it loads
        parts.append(setup.precision)
    if setup.engine == "tercet":
        parts += setup.settings.values()
    folder = MODELS / setup.engine / "-".join(parts)
    setup = replace(setup, folder=str(folder))
    stamp, version = folder.with_name(f"{folder.name}.done"), _version(setup.engine)
    if not stamp.exists() or stamp.read_text() != version:
        print(f"Converting {setup.model} for {setup.engine}, {setup.precision}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with LOG.open("ab") as log:
            subprocess.run(command("export", setup), check=True, cwd=ROOT, stderr=log)
        stamp.write_text(version)
    return setup


def bundle(model: str, precision: str = "fp32", **settings: str) -> str:
    return converted(Setup("tercet", model, precision, "", 1, settings=settings)).folder


class Worker:
    def __init__(self, setup: Setup) -> None:
        MODELS.mkdir(parents=True, exist_ok=True)
        with LOG.open("ab") as log:
            self._process: Any = subprocess.Popen(
                command("serve", converted(setup)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                text=True,
            )

    def run(self, calls: list[list[str]], options: Options) -> tuple[float, list[str]]:
        print(json.dumps([calls, options]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"the engine stopped; see {LOG}")
        seconds, outputs = json.loads(answer)
        return seconds, outputs

    def close(self) -> float:
        """Returns its peak resident memory, in MB."""
        peak = peak_megabytes(self._process.pid)
        self._process.communicate()
        return peak


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    peaks = [int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")]
    return float(peaks[0] if peaks else psutil.Process(pid).memory_info().rss) / 1e6


def _version(engine: str) -> str:
    """Tercet's bundles are made again whenever the code that writes them changes."""
    sources = sorted((ROOT / "convert").rglob("*.py")) if engine == "tercet" else []
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
