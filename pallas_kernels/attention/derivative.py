"""A GPU differentiates attention over a pack of usual size with all its scores at once, in a few large products."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.attention.lines import Keys, from_lines, into_lines
from pallas_kernels.tables import KeyRanges

MOST_SCORES = 2**28
FLOOR = -1e30  # It is finite, so that a query which sees no key subtracts no infinity.


def attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
) -> Float[Array, "tokens heads size"]:
    (tokens, heads, size), kv_heads = query.shape, key.shape[1]
    precision = lax.Precision.HIGHEST if query.dtype == jnp.float32 else lax.Precision.HIGH
    product = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    keys, at = (
        Keys.of(key, value, *map(jnp.asarray, ranges)),
        jnp.repeat(jnp.arange(tokens), heads // kv_heads)[:, None],
    )
    sees = (keys.first <= at) & (at < keys.last)
    scores = product("hqd,hkd->hqk", into_lines(query, kv_heads), keys.keys) * size**-0.5
    weights = jax.nn.softmax(jnp.where(sees, scores, FLOOR)).astype(query.dtype)
    mixed = jnp.where(sees.any(1, keepdims=True), product("hqk,hkd->hqd", weights, keys.values), 0)
    return from_lines(mixed.astype(query.dtype), heads)
