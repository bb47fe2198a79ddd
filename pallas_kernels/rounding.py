"""With these, a sum of products has the same bits however XLA fuses the steps around it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

KEPT_BITS = 22
"""XLA would drop a rounding to float32's own 23 bits."""
TERMS_AT_ONCE = 16


def unfused(product: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Round a product before it is added. Within one fusion, a compiler may otherwise join the two steps into one."""
    return lax.reduce_precision(product, exponent_bits=8, mantissa_bits=KEPT_BITS)


def sum_in_order(terms: Float32[Array, "lines terms"]) -> Float32[Array, " lines"]:
    """Sum the second axis by additions that are written out. XLA would choose the order of a reduction by its shape."""
    terms = unfused(terms)
    while (count := terms.shape[1]) > 1:
        groups = min(count, TERMS_AT_ONCE)
        first, *others = jnp.split(jnp.pad(terms, [(0, 0), (0, -count % groups)]), groups, axis=1)
        terms = sum(others, start=first)
        if count > groups:  # Fused with the next round, a whole sum would be left to a single thread of a GPU.
            terms = lax.optimization_barrier(terms)
    return terms[:, 0]
