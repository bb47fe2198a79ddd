"""Hand a pack's integers to its program in pinned host memory, which the program then copies itself.

jax would copy a NumPy array on another thread, and the launch would wait for that thread to wake.
"""

import ctypes
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from omnijax.engine.execution.flat import Integers
from omnijax.engine.execution.memory import pinned_sharding


@dataclass(eq=False)
class Letter:
    pinned: jax.Array
    view: np.ndarray
    """jax has no way to write to an array in place, so this is made from its address."""
    reader: Any = None
    """This is the result of the last pass that read it."""


class Mailbox:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._letters: dict[int, list[Letter]] = defaultdict(list)

    def post(self, integers: Integers) -> tuple[Integers, Letter]:
        """Give the same integers in pinned memory. The caller sets the letter's `reader`, or it is written over."""
        letters = self._letters[len(integers.buffer)]
        letter = next((one for one in letters if one.reader is None or one.reader.is_ready()), None)
        if letter is None:
            letters.append(letter := _blank(len(integers.buffer)))
        letter.view[:] = integers.buffer
        return Integers(letter.pinned, integers.structure, integers.shapes), letter


def _blank(size: int) -> Letter:
    pinned = jax.device_put(np.zeros(size, np.int32), pinned_sharding(), may_alias=False).block_until_ready()
    return Letter(pinned, np.ctypeslib.as_array((ctypes.c_int32 * size).from_address(pinned.unsafe_buffer_pointer())))
