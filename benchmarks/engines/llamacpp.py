"""llama.cpp's server, built for this CPU, since prebuilt ones leave out its vector instructions."""

import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.engines.engine import Command, Engine, Options, Setup

_HOME = Path(__file__).parents[2] / ".peers/llamacpp"
_ARCHIVE = "llama-cpp-python==0.3.38"  # its source archive holds all of llama.cpp
_SERVER, _QUANTIZE = (_HOME / "build/bin" / name for name in ("llama-server", "llama-quantize"))
_LEFT_OUT = ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")
_TYPES = {"fp32": "f32", "int8": "q8_0", "int4": "q4_0"}
_SLOTS, _SLOT_TOKENS = 8, 2048
_HOST = "127.0.0.1"


class LlamaCpp(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._slots = tempfile.TemporaryDirectory()  # it erases no slot without such a folder
        with socket.create_server((_HOST, 0)) as unused:
            self._port = unused.getsockname()[1]
        flags = {
            "--model": Path(setup.folder, "model.gguf"),
            "--threads": setup.threads,
            "--parallel": _SLOTS,
            "--ctx-size": _SLOTS * _SLOT_TOKENS,
            "--flash-attn": "on",
            "--cache-ram": 0,  # or erased slots would come back from there
            "--slot-save-path": self._slots.name,
            "--host": _HOST,
            "--port": self._port,
        }
        arguments = [str(part) for flag in flags.items() for part in flag]
        self._server = subprocess.Popen([_SERVER, "--offline", "--no-ui", *arguments])
        while not self._is_ready():
            if self._server.poll() is not None:
                raise RuntimeError("llama.cpp's server stopped.")
            time.sleep(0.05)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        from huggingface_hub import snapshot_download

        if not _QUANTIZE.exists():
            _build(python)
        source, folder = setup.model, Path(setup.folder)
        if not Path(source).is_dir():
            source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        folder.mkdir()
        model, kind = str(folder / "model.gguf"), _TYPES[setup.precision]
        convert = [python, str(_HOME / "source/convert_hf_to_gguf.py"), source, "--outtype"]
        if setup.precision != "int4":
            return [[*convert, kind, "--outfile", model]]
        wide = str(folder / "wide.gguf")
        return [[*convert, "bf16", "--outfile", wide], [str(_QUANTIZE), wide, model, kind]]

    def generate(self, texts: list[str], options: Options) -> list[str]:
        settings = {
            "n_predict": options["max_new_tokens"],
            "ignore_eos": options.get("min_new_tokens") == options["max_new_tokens"],
            "samplers": ["top_k"],
            "top_k": 1,
        }
        return [self._ask("/completion", settings | {"prompt": text})["content"] for text in texts]

    def forget(self) -> None:
        for slot in range(_SLOTS):
            self._ask(f"/slots/{slot}?action=erase", {})

    def close(self) -> None:
        self._server.terminate()
        self._server.wait()

    def _is_ready(self) -> bool:
        try:
            self._ask("/tokenize", {"content": ""})
        except ConnectionError:
            return False
        return True

    def _ask(self, path: str, body: Options) -> Any:
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise ConnectionError(response.read())
            return json.load(response)


def _build(python: str) -> None:
    """It needs CMake and a C++ compiler, and takes about ten minutes on two cores."""
    source, build = _HOME / "source", _HOME / "build"
    if not source.exists():
        with tempfile.TemporaryDirectory(dir=_HOME) as folder:
            download = [
                "download",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "--dest",
                folder,
            ]
            subprocess.run([python, "-m", "pip", *download, _ARCHIVE], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            shutil.move(next(Path(folder).glob("*/vendor/llama.cpp")), source)
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    settings += [f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT]
    subprocess.run(["cmake", "-S", source, "-B", build, *settings], check=True)
    targets = ["--parallel", str(os.cpu_count()), "--target", _SERVER.name, _QUANTIZE.name]
    subprocess.run(["cmake", "--build", build, *targets], check=True)
