"""Compute the logits of chosen tokens, and log-probabilities, without a tokens × vocabulary array."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from omnijax.model.numerics import FLOAT32, Numerics
from pallas_kernels.rounding import sum_in_order


@partial(jax.jit, static_argnames="numerics")
def picked_logits(
    table: Float[Array, "vocabulary width"],
    hidden: Float[Array, "lines width"],
    tokens: Int[Array, " lines"],
    numerics: Numerics = FLOAT32,
) -> Float[Array, " lines"]:
    terms = hidden * jnp.take(table, tokens, axis=0, mode="clip").astype(jnp.float32)
    return sum_in_order(terms) if numerics.ordered else terms.sum(1)


@partial(jax.jit, static_argnames=("numerics", "block"))
def log_normalisers(
    table: Float[Array, "vocabulary width"], hidden: Float[Array, "lines width"], numerics: Numerics, block: int
) -> Float[Array, " lines"]:
    """Subtracting these turns logits into log-probabilities. The vocabulary is taken `block` tokens at a time."""
    size = min(block, len(table))
    dtype = jnp.promote_types(table.dtype, numerics.dtype)
    precision = numerics.precision if dtype == jnp.float32 else None
    columns = hidden.T.astype(dtype)

    @jax.checkpoint
    def over_block(start: Array) -> Array:
        # The last block is moved back to fit, and ignores what the one before it has counted.
        moved = jnp.minimum(start, len(table) - size)
        # The table is tied to the step, or a CPU would widen the whole of a bfloat16 table ahead of the loop.
        whole, moved = lax.optimization_barrier((table, moved))
        part = lax.dynamic_slice_in_dim(whole, moved, size).astype(dtype)
        logits = jnp.dot(part, columns, precision=precision, preferred_element_type=jnp.float32)
        return jax.nn.logsumexp(jnp.where((moved + jnp.arange(size) >= start)[:, None], logits, -jnp.inf), axis=0)

    return jax.nn.logsumexp(lax.map(over_block, jnp.arange(0, len(table), size)), axis=0)
