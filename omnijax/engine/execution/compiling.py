"""Compile the engine's programs."""

import threading
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from omnijax.engine.execution.exporting import traces_apart

T = TypeVar("T")
Steps = Generator[Future[Any] | None, None, T]
"""Slow work yields wherever it can give way. If it yields a future, it cannot go on until that is done."""

COMPILER_OPTIONS = {
    # XLA's own loops stop at 256 bits unless told, though its matrix products use AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # Timing the candidates for each product would take most of a start, and finds none that is faster.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # It would join a slice of the pack to the Mosaic kernel that reads it, and run both outside the command buffer.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
"""Each device ignores the other's options."""

_tracing = threading.Lock()
_background = ThreadPoolExecutor(1, "omnijax-compile-later")
in_background = _background.submit


def compile_ahead(program: Any, *arguments: Any) -> None:
    """Threads compile side by side, but trace one at a time, unless other processes trace for them.

    Tracing holds the GIL, so several at once would all finish late, and would starve the thread that answers requests.
    """
    with nullcontext() if traces_apart() else _tracing:
        lowered = program.lower(*arguments)
    lowered.compile()


def awaited(future: Future[T]) -> Steps[T]:
    yield future
    return future.result()


def at_once(steps: Steps[T]) -> T:
    """Take all the steps without giving way."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
