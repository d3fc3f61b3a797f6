"""The cores and the memory that this process may use, which the defaults follow."""

import math
import os
from pathlib import Path

import psutil

_MOST_USEFUL_THREADS = 16  # a decoding step is too short to share among more
_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU limit."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
        cores = len({_core_of(cpu) for cpu in cpus})
    else:
        cores = os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota(_CGROUP), _MOST_USEFUL_THREADS)))


def default_cache_bytes(memory: int, weights: int) -> int:
    """A quarter of a device's memory, or half of what the weights leave if that is less."""
    return max(min(memory // 4, (memory - weights) // 2), memory // 32)


def host_memory() -> int:
    """The machine's memory, within its container's limit."""
    return int(min(psutil.virtual_memory().total, memory_quota(_CGROUP)))


def cpu_quota(cgroup: Path) -> float:
    """The CPUs' worth of time that a control group allows, under version 2 or 1."""
    words = _words(cgroup / "cpu.max") or [
        *_words(cgroup / "cpu/cpu.cfs_quota_us"),
        *_words(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else math.inf


def memory_quota(cgroup: Path) -> float:
    """The bytes that a control group allows, under version 2 or 1."""
    words = _words(cgroup / "memory.max") or _words(cgroup / "memory/memory.limit_in_bytes")
    return int(words[0]) if words and words[0].isdigit() else math.inf


def _core_of(cpu: int) -> str:
    siblings = _words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
    return siblings[0] if siblings else str(cpu)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="ascii").split()
    except OSError:
        return []
