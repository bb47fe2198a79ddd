"""A loop that stops at a run-time bound, and can still be differentiated when asked."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Carry = TypeVar("Carry")


def repeat(step: Callable[[jax.Array, Carry], Carry], carry: Carry, count: jax.Array, *, most: int | None) -> Carry:
    """Run `step` `count` times. Given `most`, the loop has that fixed length and idles after `count` steps."""
    if most is None:
        return lax.fori_loop(0, count, step, carry)

    # Recomputed in the backward pass, or each step would keep its own copy of all that `step` closes over.
    @jax.checkpoint
    def guarded(carry: Carry, index: jax.Array) -> tuple[Carry, None]:
        return lax.cond(index < count, step, lambda _, carry: carry, index, carry), None

    return lax.scan(guarded, carry, jnp.arange(most))[0]
