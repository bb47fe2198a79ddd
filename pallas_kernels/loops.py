"""Loops for the XLA versions: one that can be differentiated when asked, and one that fixes the shape of its work."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Carry = TypeVar("Carry")
EXACT_TILE = 64


def repeat(step: Callable[[jax.Array, Carry], Carry], carry: Carry, count: jax.Array, *, most: int | None) -> Carry:
    """Run `step` `count` times. Given `most`, the loop has that fixed length and idles after `count` steps."""
    if most is None:
        return lax.fori_loop(0, count, step, carry)

    # Recomputed in the backward pass, or each step would keep its own copy of all that `step` closes over.
    @jax.checkpoint
    def guarded(carry: Carry, index: jax.Array) -> tuple[Carry, None]:
        return lax.cond(index < count, step, lambda _, carry: carry, index, carry), None

    return lax.scan(guarded, carry, jnp.arange(most))[0]


def map_tokens(function: Callable[..., Any], *arrays: Any, exact: bool) -> Any:
    """Apply a function that treats each token apart. With `exact`, it sees them in tiles of one size.

    Compilers choose algorithms and fusions by shape, so a token's bits are only repeatable within one shape.
    """
    if not exact:
        return function(*arrays)
    tokens = len(jax.tree.leaves(arrays)[0])
    assert tokens > EXACT_TILE, "a loop of one step is unrolled, and fused with what is around it"
    tiles = jax.tree.map(lambda array: jnp.reshape(array, (tokens // EXACT_TILE, EXACT_TILE, *array.shape[1:])), arrays)
    results = lax.map(lambda tile: function(*tile), tiles)
    return jax.tree.map(lambda result: result.reshape(tokens, *result.shape[2:]), results)
