"""The solve does the part of the delta rule that needs no state, and hands this to the scan of either back end.

Let `D[i, j]` be the decay from token `j` to a token `i` of its chunk that continues it, `A = tril(β k kᵀ ∘ D, -1)`, and
`X = (I + A)⁻¹ β`. Repeated keys make large terms cancel in every product with `X`, so those are all taken here, with
spare bits. What they give is well conditioned, and the scan can multiply it in the precision of its inputs.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike


class Solved(NamedTuple):
    """The matrices have a line for each token, not each chunk, since most of a table is unused. Padding is not written.

    They come as terms that the scan can multiply as they are.
    """

    to_output: list[Any]
    """This is `tril(q kᵀ ∘ D) X`, as `[tokens, value_heads * chunk]`."""
    to_state: list[Any]
    """This is `Xᵀ (D[-1] k)`, as `[tokens, value_heads * key_size]`."""
    from_start: Any
    """This is the decay from a chunk's start through each of its tokens, as `[chunks, value_heads, chunk]`."""

    @classmethod
    def shapes(
        cls, tokens: int, heads: int, chunks: int, *, chunk_size: int, key_size: int, dtype: DTypeLike, terms: int = 1
    ) -> "Solved":
        matrices = ([ShapeDtypeStruct((tokens, heads * side), dtype)] * terms for side in (chunk_size, key_size))
        return cls(next(matrices), next(matrices), ShapeDtypeStruct((chunks, heads, chunk_size), jnp.float32))
