"""The entry point for masked attention."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention import xla
from pallas_kernels.choice import Kernels, run_chosen
from pallas_kernels.tables import KeyRanges, Pages


def masked_attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
    pages: Pages | None = None,
    *,
    exact: bool = False,
    kernels: Kernels = "auto",
) -> Float[Array, "tokens heads size"]:
    """Softmax attention, scaled by `size ** -0.5`, over `pages` and the pack's own keys, in the dtype of `query`.

    Padding (a token whose own range is empty) gives zeros, as does a query that sees no key. With `exact`, a query's
    result depends only on the keys that it sees and on their places within blocks of 64, bit for bit.
    """
    return run_chosen(kernels, partial(_on_xla, exact=exact), query, key, value, ranges, pages)


def _on_xla(query: Array, key: Array, value: Array, ranges: KeyRanges, pages: Pages | None, **options: bool) -> Array:
    # A padding query may hold NaN, which the backward pass would carry into every key of its block.
    real = (ranges.first < ranges.last)[:, None, None]
    return jnp.where(real, xla.attention(jnp.where(real, query, 0), key, value, ranges, pages, **options), 0)
