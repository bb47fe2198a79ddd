"""The entry point for masked attention."""

from jaxtyping import Array, Float

from pallas_kernels.attention import xla
from pallas_kernels.choice import Kernels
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

    A query that sees no key gives zeros. With `exact`, a query's result depends only on the keys that it sees and on
    their places within blocks of 64, bit for bit.
    """
    return xla.attention(query, key, value, ranges, pages, exact=exact)
