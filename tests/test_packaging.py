"""Both installs, used from outside the checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env", cwd=folder)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "env",
        "install",
        "--no-compile",
        *requirements,
        cwd=folder,
    )
    return folder / "env/bin"


def test_the_full_install_brings_all_that_the_runtime_needs():
    full, light = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"]
        for x in (ROOT, ROOT / "runtime")
    )
    assert set(light["dependencies"]) < set(full["dependencies"])
    assert set(light["optional-dependencies"]["audio"]) < set(full["dependencies"])
    assert light["optional-dependencies"]["ray"] == full["optional-dependencies"]["ray"]


def test_the_runtime_alone_has_no_torch_and_runs_a_bundle(tiny, tmp_path):
    subject, commands = tiny("qwen3"), new_environment(tmp_path, f"{ROOT / 'runtime'}[cpu]")
    printed = run(
        commands / "tercet",
        "generate",
        subject.bundle,
        "Hi",
        "--chat",
        "--max-new-tokens",
        4,
        cwd=tmp_path,
    )
    assert printed.strip() == subject.model.generate("Hi", chat=True, max_new_tokens=4).strip()
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert "runtime" in installed
    assert not installed & {"torch", "transformers", "convert", "onnx", "av"}
    script = (
        "import runtime, sys; print(runtime.load(sys.argv[1]).transcribe([0.0] * 800).duration)"
    )
    assert run(commands / "python", "-c", script, tiny("whisper").bundle, cwd=tmp_path) == "0.05\n"


def test_the_wheel_holds_both_packages_whole(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    packed = {
        name
        for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
        if name.endswith((".py", ".opus"))
    }
    assert packed == {
        path.relative_to(ROOT).as_posix()
        for x in ("convert", "runtime")
        for path in (ROOT / x).rglob("*")
        if path.suffix in (".py", ".opus")
    }


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_full_install_converts_and_runs(tiny, tmp_path, origin):
    import torch

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    project = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    commands = new_environment(tmp_path, project, f"torch=={torch.__version__.partition('+')[0]}")
    subject = tiny("t5-v1.1")
    run(commands / "convert", "t5", subject.source, "-o", "out", cwd=tmp_path)
    printed = run(commands / "tercet", "generate", "out", "a", "--max-new-tokens", 4, cwd=tmp_path)
    assert printed == subject.model.generate("a", max_new_tokens=4) + "\n"
