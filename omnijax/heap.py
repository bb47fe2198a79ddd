"""Tuning glibc's allocator for passes on a CPU.

XLA allocates a pass's scratch memory anew for every call. By default glibc maps a block that large afresh each time,
and the page faults take a sixth of the pass. Whoever has set the allocator's own variables keeps their choice.
"""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
KEPT_BYTES = 2**30


def use_one_heap() -> None:
    """Call it before starting threads: a thread's own heap cannot hold a block of more than 64 MB."""
    _set(M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Call it after loading, so that the weights still go back to the system when they are freed."""
    _set(M_MMAP_MAX, 0)
    _set(M_TRIM_THRESHOLD, KEPT_BYTES)


def _set(option: int, value: int) -> None:
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ)
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
