"""Making a new session independent of the files that it was loaded from.

ONNX Runtime maps its weight files, and keeps the mappings of the tensors that it does not pack. A
copy over such a file would change the model's answers, or kill the process with SIGBUS.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_MAPPINGS = Path("/proc/self/maps")
_MAP_FIXED = 0x10
_PIECE = 4 << 20  # bytes at a time, so that a large table is never held twice

# By process and files. Another load's mappings come and go, and must not be taken for one's own.
_locks: dict[object, threading.Lock] = {}


@contextmanager
def private_weights(options: Any, files: Sequence[Path]) -> Iterator[None]:
    """Load a session with these options inside the block.

    On Linux, the few tensors that stay mapped then move to ordinary memory. Elsewhere ONNX Runtime
    copies every tensor as it loads, which is slower.
    """
    if not _MAPPINGS.exists():
        contents = [np.memmap(path, np.uint8, "r") for path in files]
        names, sizes = [path.name for path in files], [len(content) for content in contents]
        options.add_external_initializers_from_files_in_memory(names, contents, sizes)
        yield
        return
    with _locks.setdefault((os.getpid(), *files), threading.Lock()):
        before = _mappings_of(files)
        yield
        for addresses in _mappings_of(files) - before:
            for offset in range(0, len(addresses), _PIECE):
                _replace_with_copy(addresses[offset : offset + _PIECE])


def _mappings_of(files: Sequence[Path]) -> set[range]:
    """The private ones, which is how ONNX Runtime maps."""
    paths = {os.fsencode(path.resolve()).replace(b"\n", rb"\012") for path in files}
    found = set()
    for line in _MAPPINGS.read_bytes().split(b"\n")[:-1]:
        addresses, permissions, *_, path = line.split(maxsplit=5)
        if path in paths and permissions.endswith(b"p"):
            found.add(range(*(int(address, 16) for address in addresses.split(b"-"))))
    return found


def _replace_with_copy(addresses: range) -> None:
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * len(addresses)).from_address(addresses.start))
    content = memory.copy()
    map_memory = ctypes.CDLL(None).mmap
    map_memory.restype = ctypes.c_void_p
    start, size = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if map_memory(start, size, access, flags, -1, ctypes.c_long(0)) != addresses.start:
        raise MemoryError("There is no memory for a private copy of the weights.")
    memory[:] = content
