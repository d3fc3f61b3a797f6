"""Watching a model at work: its forward passes, and the KV cache memory that it really holds."""

import threading
import time
import weakref
from typing import NamedTuple

from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.backends.fast.encoder import Encoder
from runtime.backends.fast.memory import HostMemory


class Pass(NamedTuple):
    kind: str  # "decoder" or "encoder"
    tokens: int
    scored: int = 0


def record_passes(monkeypatch):
    """The list that each pass is added to. An encoder's chunk counts once for each stage."""
    passes, run, encode = [], CpuRunner.run, Encoder._call_encoder

    def decoder_pass(runner, feeds, *rest, **named):
        tokens = sum(len(feed.nodes) for feed in feeds)
        scored = sum(len(feed.scored) for feed in feeds)
        passes.append(Pass("decoder", tokens, scored))
        return run(runner, feeds, *rest, **named)

    def encoder_pass(encoder, inputs):
        output = encode(encoder, inputs)
        rows, tokens, _ = output.shape()
        passes.append(Pass("encoder", rows * tokens))
        return output

    monkeypatch.setattr(CpuRunner, "run", decoder_pass)
    monkeypatch.setattr(Encoder, "_call_encoder", encoder_pass)
    return passes


class Allocations:
    """The bytes of KV cache that are alive, counted where they are allocated and freed."""

    def __init__(self, monkeypatch):
        self.live = self.peak = 0
        self._lock = threading.RLock()
        zeros = HostMemory.zeros

        def counted(memory, shape, dtype):
            block = zeros(memory, shape, dtype)
            self._add(block.storage.nbytes)
            weakref.finalize(block.storage, self._add, -block.storage.nbytes)
            return block

        monkeypatch.setattr(HostMemory, "zeros", counted)

    def _add(self, size):
        with self._lock:
            self.live += size
            self.peak = max(self.peak, self.live)


def count_calls(monkeypatch, owner, name, noted=lambda *_: True):
    """The list that gets an entry for each call: what `noted` makes of its arguments."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: calls.append(noted(*x)) or method(*x, **y))
    return calls


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
