"""Tune glibc's allocator for passes on a CPU, and for a server's pictures on a GPU.

XLA allocates a pass's scratch memory anew for every call. By default glibc maps a block that large afresh each time,
and the page faults take a sixth of the pass. Whoever has set the allocator's own variables keeps their choice.
"""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from importlib.util import find_spec

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
KEPT_BYTES = 2**30
PICTURE_BYTES = 2**25
THREAD_CACHES = "glibc.malloc.tcache_count=2048"
RESTARTED = "_OMNIJAX_RESTARTED"


def restart_with_thread_caches() -> None:
    """Replace this process with its own command line, since glibc takes this setting only as a process starts.

    The compiler's threads make millions of small allocations, and without it they queue for the one heap's lock.
    """
    if RESTARTED in os.environ or not _ours_to_tune():
        return
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), THREAD_CACHES]))
    with suppress(OSError):
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"GLIBC_TUNABLES": tunables, RESTARTED: "1"},
        )


def use_one_heap() -> None:
    """Make all threads share one heap, since their own cannot hold a block over 64 MB. Call it before they start."""
    _set(M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Keep freed blocks for the next pass. Call it after loading, so that freed weights still go to the system."""
    _set(M_MMAP_MAX, 0)
    _set(M_TRIM_THRESHOLD, KEPT_BYTES)


def keep_freed_pictures() -> None:
    """Beside a GPU, keep a few freed pictures' worth in each heap. Otherwise each picture takes hundreds of faults."""
    _set(M_MMAP_THRESHOLD, PICTURE_BYTES, on_a_gpu=True)
    _set(M_TRIM_THRESHOLD, 2 * PICTURE_BYTES, on_a_gpu=True)


def _set(option: int, value: int, *, on_a_gpu: bool = False) -> None:
    if _ours_to_tune(on_a_gpu=on_a_gpu):
        ctypes.CDLL(None).mallopt(option, value)


def _ours_to_tune(*, on_a_gpu: bool = False) -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "").replace(THREAD_CACHES, "")
    tuned = "glibc.malloc" in tunables or any(name.startswith("MALLOC_") for name in os.environ)
    # With a GPU, one heap would only make the host's threads queue.
    return not tuned and platform.libc_ver()[0] == "glibc" and may_use_a_gpu() == on_a_gpu


def may_use_a_gpu() -> bool:
    """Say whether jax is likely to find a GPU, without importing it."""
    if os.environ.get("JAX_PLATFORMS", "").startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        return bool(find_spec("jax_plugins") and ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False
