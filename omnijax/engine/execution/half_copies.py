"""Convert the vision tower's matrices to float16 once, not for every picture. The published ones stay, to be saved."""

from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakValueDictionary

import jax.numpy as jnp
from jaxtyping import Array


@dataclass
class _Copy:
    source: Array
    """While it is held here, no other array can have its id."""
    half: Array


class HalfCopies:
    """Towers on one base share their copies, which last as long as any holder does."""

    _everyone: ClassVar[WeakValueDictionary[int, _Copy]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._held: list[_Copy] = []

    def of(self, array: Array) -> Array:
        """Only an array in bfloat16 is copied."""
        if array.dtype != jnp.bfloat16:
            return array
        copy = self._everyone[id(array)] = self._everyone.get(id(array)) or _Copy(array, array.astype(jnp.float16))
        self._held.append(copy)
        return copy.half
