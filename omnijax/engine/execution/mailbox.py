"""Hand a program its inputs in pinned host memory, which the program then copies itself.

jax would copy a NumPy array on another thread, and the launch would wait for that thread to wake.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from omnijax.engine.execution.memory import host_view, pinned_sharding

T = TypeVar("T")


class _Letter(NamedTuple):
    pinned: jax.Array
    view: np.ndarray


class Mailbox:
    def __init__(self) -> None:
        self._sent: dict[tuple[int, np.dtype], deque[tuple[_Letter, Any]]] = defaultdict(deque)
        """Letters of each size come with their receipts, oldest first."""
        self._lock = threading.Lock()

    def send(self, launch: Callable[..., tuple[Any, T]], *inputs: Sequence[np.ndarray]) -> tuple[Any, T]:
        """Call `launch` with one flat array for each input, which holds that input's parts end to end.

        Its first result is the receipt: an array of the program that reads them, which nobody may donate.
        """
        letters = [self._written(parts) for parts in inputs]
        receipt, result = launch(*(letter.pinned for letter in letters))
        with self._lock:
            for letter in letters:
                self._sent[letter.view.size, letter.view.dtype].append((letter, receipt))
        return receipt, result

    def _written(self, parts: Sequence[np.ndarray]) -> _Letter:
        kind = sum(part.size for part in parts), parts[0].dtype
        with self._lock:
            sent = self._sent[kind]
            free = sent.popleft()[0] if sent and sent[0][1].is_ready() else None
        letter = free or _blank(*kind)
        np.concatenate([part.ravel() for part in parts], out=letter.view)
        return letter


def _blank(size: int, dtype: np.dtype) -> _Letter:
    pinned = jax.device_put(np.zeros(size, dtype), pinned_sharding(), may_alias=False).block_until_ready()
    return _Letter(pinned, host_view(pinned))
