"""Tune Python itself for a process that serves."""

import gc
import sys

from omnijax.runtime.allocator import keep_freed_pictures

SWITCH_SECONDS = 0.0005
"""A thread waits this long for the GIL at most. With Python's 5 ms, a pack could take longer to plan than to run."""


def tune_interpreter() -> None:
    """Shorten the pauses that the garbage collector, the GIL and page faults cause. Call it once the model is warm."""
    # Loading and tracing leave many lasting objects, and each full collection would stop every thread to walk them.
    gc.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    keep_freed_pictures()
