"""Engines' environments, converted models and worker processes."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
import zipfile
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any

import psutil
import xxhash

from benchmarks.engines import engine_class
from benchmarks.engines.engine import Setup
from benchmarks.rows import RANDOM, Output, Work

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models/bench"
LOG = MODELS / "engines.log"

_EAGER = ("eager", "eager-whisper")


def _environment() -> dict[str, str]:
    return os.environ | {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}  # no peer's telemetry


def is_installed(engine: str) -> bool:
    """Only CTranslate2 can share Tercet's environment."""
    return engine == "ctranslate2" and util.find_spec(engine) is not None


def python_for(engine: str) -> Path:
    """A peer's interpreter, installed on first use from its dependency group."""
    if engine in ("tercet", "commit", *_EAGER) or is_installed(engine):
        return Path(sys.executable)
    folder = ROOT / ".peers" / engine
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))[
        "dependency-groups"
    ]
    ours = [f"{x}=={metadata.version(x).partition('+')[0]}" for x in ("torch", "httpx2")]
    wanted = [*ours, *groups[engine]]
    stamp = folder / "installed.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != wanted:
        print(f"Installing {engine} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True
        )
        # No text model uses it, and transformers cannot start if it does not match torch's build.
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"])
        stamp.write_text(json.dumps(wanted))
    return python


def checked_out(revision: str) -> Path:
    """A folder with the two packages as they are at a revision of this repository."""
    command = ["git", "rev-parse", "--verify", "--short", f"{revision}^{{commit}}"]
    commit = subprocess.check_output(command, cwd=ROOT, text=True).strip()
    folder = ROOT / ".peers" / f"tercet-{commit}"
    if not folder.exists():
        command = ["git", "archive", "--format=zip", commit, "convert", "runtime"]
        with zipfile.ZipFile(io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as archive:
            archive.extractall(folder)
    return folder


def checkpoint(model: str) -> str:
    """A model with random weights is made on first use."""
    if not model.startswith(RANDOM):
        return model
    from benchmarks.random_models import DEPLOYED, save_random

    size = model.removeprefix(RANDOM)
    return str(save_random(size, MODELS / "random" / model, real_tokenizer=size in DEPLOYED))


def converted(setup: Setup) -> Setup:
    """The setup with its model's folder, which is made if need be and kept until deleted."""
    setup = replace(setup, model=checkpoint(setup.model))
    if setup.engine in _EAGER:
        return setup
    parts = [Path(setup.model).name]
    if setup.engine not in ("ctranslate2", "faster-whisper"):  # which quantize as they load
        parts.append(setup.precision)
    if setup.engine == "tercet":
        parts += setup.settings.values()
    folder = MODELS / (Path(setup.code).name or setup.engine) / "-".join(parts)
    setup = replace(setup, folder=str(folder))
    stamp = folder.with_name(f"{folder.name}.done")
    if not stamp.exists():
        print(f"Converting {setup.model} for {setup.engine}, {setup.precision}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with LOG.open("ab") as log:
            run = partial(subprocess.run, check=True, env=_environment(), stdout=log, stderr=log)
            python = str(python_for(setup.engine))
            for command in engine_class(setup.engine).conversion(setup, python):
                run(command, cwd=setup.code or ROOT)
        stamp.touch()
    return setup


def bundle(model: str, precision: str = "fp32", **settings: str) -> str:
    return converted(Setup("tercet", model, precision, "", 1, settings=settings)).folder


class Worker:
    def __init__(self, setup: Setup) -> None:
        MODELS.mkdir(parents=True, exist_ok=True)
        with LOG.open("ab") as log:
            self._process: Any = subprocess.Popen(
                [
                    python_for(setup.engine),
                    "-m",
                    "benchmarks.worker",
                    json.dumps(asdict(converted(setup))),
                ],
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                text=True,
            )

    def run(self, work: Work) -> tuple[float, list[Output]]:
        print(json.dumps(work), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"the engine stopped; see {LOG}")
        seconds, outputs = json.loads(answer)
        return seconds, outputs

    def close(self) -> float:
        """Returns its peak resident memory, in MB."""
        servers = psutil.Process(self._process.pid).children()
        peak = sum(peak_megabytes(process.pid) for process in (self._process, *servers))
        self._process.communicate()
        return peak


def eager_outputs(like: Setup, work: Work) -> list[Output]:
    """In fp32. They are kept, since they take minutes."""
    work = work._replace(clients=1)
    key = repr((like.model, like.device, work, metadata.version("transformers")))
    if work.kind == "speech":
        key += repr([Path(path).stat().st_size for paths in work.calls for path in paths])
    kept = MODELS / "eager" / f"{xxhash.xxh3_64_hexdigest(key.encode())}.json"
    if not kept.exists():
        engine = "eager-whisper" if work.kind == "speech" else "eager"
        worker = Worker(Setup(engine, like.model, "fp32", "", like.threads, like.device))
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(worker.run(work)[1]), encoding="utf-8")
        worker.close()
    return list(json.loads(kept.read_text(encoding="utf-8")))


def measured(command: list[str]) -> tuple[float, float]:
    """Run a command. Returns its seconds, and its peak resident memory in MB."""
    start, peak = time.perf_counter(), 0.0
    with LOG.open("ab") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=_environment(), stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, peak_megabytes(process.pid))
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{command} failed; see {LOG}")
    return time.perf_counter() - start, peak


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    peaks = [int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")]
    return float(peaks[0] if peaks else psutil.Process(pid).memory_info().rss) / 1e6
