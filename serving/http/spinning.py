"""Keep a core awake around a lone request. One that has slept wakes late, and with cold caches."""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from omnijax.runtime.cores import usable_cores

SPIN_SECONDS = 0.05
"""This covers a short request's pass, and a caller that asks again as soon as it has its answer."""
LEAST_CORES = 4
"""With fewer, two processes that spin would hold up the GPU's driver."""
LOOK_SECONDS = 2e-5
"""Each look at a running pass leaves garbage that the next launch has to collect, so looks are this far apart."""


class Spinner:
    def __init__(self, *, wanted: bool) -> None:
        self._seconds = SPIN_SECONDS if wanted and usable_cores() >= LEAST_CORES else 0
        self._until = 0.0
        self._turning = False

    def begin(self) -> None:
        self._until = perf_counter() + self._seconds

    def end(self) -> None:
        self._until = 0

    def spin_while(self, waiting: Callable[[], bool]) -> None:
        """Return once the time is up, if not before. The caller may then still have to wait."""
        while (now := perf_counter()) < self._until and waiting():
            while perf_counter() < now + LOOK_SECONDS:
                os.sched_yield()

    def keep_turning(self, loop: asyncio.AbstractEventLoop) -> None:
        """An event loop does not sleep while it has something to call."""

        def turn() -> None:
            self._turning = perf_counter() < self._until
            if self._turning:
                loop.call_soon(turn)

        if not self._turning:
            turn()
