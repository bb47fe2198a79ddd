"""A pass seals its numbers, so that the host can take them as soon as they lie in pinned memory.

XLA says that they are ready only after a callback has woken two threads, which takes about 0.2 ms.
"""

import time
from contextlib import suppress
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.errors import JaxRuntimeError
from jaxtyping import Array, Float, Int

from omnijax.engine.execution.memory import host_view
from pallas_kernels.tables import Table

Words = Any
"""These are a pass's sealed numbers. The declared type of jax's arrays has no `is_ready`."""


def new_stamp() -> Int[np.ndarray, ""]:
    """A stamp tells a pass's numbers from those that an earlier one has left at the same address."""
    return np.array(time.perf_counter_ns() % (2**31 - 1) + 1, np.int32)


def sealed(numbers: Float[Array, " numbers"], stamp: Int[Table, ""]) -> Int[Array, " words"]:
    """Add a word that makes all of them sum to `stamp`. A copy's last word alone would not show that the rest came."""
    words = lax.bitcast_convert_type(numbers, jnp.int32)
    return jnp.append(words, stamp - words.sum(dtype=jnp.int32))


def has_arrived(words: Words, stamp: Int[Table, ""]) -> bool:
    return words.is_ready() or _is_whole(words, stamp)


def unsealed(words: Words, stamp: Int[Table, ""]) -> Float[np.ndarray, " numbers"]:
    """Wait for the numbers, unless they have arrived. A pass that has failed raises its error here."""
    early = not words.is_ready() and _is_whole(words, stamp)
    return (host_view(words).copy() if early else np.asarray(words))[:-1].view(np.float32)


def _is_whole(words: Words, stamp: Int[Table, ""]) -> bool:
    """A CPU gives a result its memory only as the pass starts, and asking for it would wait with the GIL in hand."""
    if words.sharding.memory_kind == "pinned_host" and words.device.platform != "cpu":
        with suppress(JaxRuntimeError):  # The result of a failed pass may have no memory.
            return bool(host_view(words).sum(dtype=np.int32) == stamp)
    return False
