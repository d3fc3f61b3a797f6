"""Altering checkpoints and bundles, and running the commands."""

import contextlib
import io
import json
import shutil
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx

from convert import cli


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    kept = {name: value for name, value in content.items() if name not in remove}
    path.write_text(json.dumps(kept | changes))


def copy_of(folder, into):
    return shutil.copytree(folder, into / folder.name)


def corrupt_weight(bundle, graph, name_part):
    """Add 1 to a single value of the first weight of `graph` whose name holds `name_part`."""
    initializers = onnx.load(bundle / graph, load_external_data=False).graph.initializer
    tensor = next(tensor for tensor in initializers if name_part in tensor.name)
    place = {entry.key: entry.value for entry in tensor.external_data}
    values = np.memmap(bundle / place["location"], np.float32, "r+", int(place["offset"]), (8,))
    values[5] += 1
    values.flush()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def tercet(*arguments, stdin=b""):
    """Run the `tercet` command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO()), io.TextIOWrapper(io.BytesIO())
    with (
        mock.patch.object(sys, "argv", ["tercet", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch("signal.signal"),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code or 0
    for stream in (out, err):
        stream.flush()
    outcome = Outcome(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    assert "Traceback" not in outcome.err
    return outcome
