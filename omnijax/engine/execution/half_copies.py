"""Convert the vision tower's matrices to float16 once, not for every picture. The published ones stay, to be saved."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
from jaxtyping import Array

LEAST_FREE_BYTES = 8 * 2**30


def has_room_for_copies() -> bool:
    """They save a millisecond a picture, which is not worth any of a small GPU's memory."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return "bytes_limit" not in memory or memory["bytes_limit"] - memory["bytes_in_use"] >= LEAST_FREE_BYTES


@dataclass
class _Copy:
    source: Array
    """While it is held here, no other array can have its id."""
    half: Array


class HalfCopies:
    """Towers on one base share their copies, which last as long as any holder does."""

    _everyone: ClassVar[WeakValueDictionary[int, _Copy]] = WeakValueDictionary()

    def __init__(self, also: Iterable[Array] = ()) -> None:
        self._held: list[_Copy] = []
        self._also = set(map(id, also))

    def of(self, array: Array) -> Array:
        """Only an array in bfloat16 is copied, or one that was given as `also`."""
        if array.dtype != jnp.bfloat16 and id(array) not in self._also:
            return array
        copy = self._everyone[id(array)] = self._everyone.get(id(array)) or _Copy(array, array.astype(jnp.float16))
        self._held.append(copy)
        return copy.half
