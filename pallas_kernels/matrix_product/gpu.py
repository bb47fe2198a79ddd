"""Choose the tiles for a product on a GPU, and with them the back end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.operands import Scaled, Transposed, dtype_of, outputs_of
from pallas_kernels.matrix_product.tiles import (
    MosaicProductTiles,
    ProductTiles,
    mosaic_candidates,
    mosaic_takes,
    triton_tiles,
)
from pallas_kernels.tiles import SIDE, has_mosaic, target_generation


@partial(jax.jit, static_argnames=["dtype", "gated", "interpret", "mosaic", "tiles"])
def matrix_products(
    x: Float[Array, "lines inputs"],
    weights: list[Any],
    onto: Float[Array, "lines outputs"] | None,
    narrow: Scaled | None = None,
    *,
    dtype: DTypeLike,
    gated: bool,
    interpret: bool,
    mosaic: bool = True,
    tiles: ProductTiles | MosaicProductTiles | None = None,
) -> list[Float[Array, "lines _"]]:
    """Each back end is imported only here, since the XLA version must work without them.

    Exact mode needs one back end for a weight, whatever the number of lines, and however the weight lies in memory.
    """
    from pallas_kernels.matrix_product import triton, triton_rounding

    eight_bits, generation = isinstance(weights[0], Scaled), target_generation()
    left = (narrow or triton_rounding.round_lines(x, interpret=interpret)) if eight_bits else x
    element_bytes = 1 if eight_bits else max(dtype_of(part).itemsize for part in (x, *weights))
    mosaic = mosaic and not interpret and has_mosaic(generation) and (eight_bits or dtype_of(weights[0]) == x.dtype)

    def multiply(weights: list[Any]) -> Array:
        own, outputs = tiles, sum(map(outputs_of, weights)) // (1 + gated)
        if not own and mosaic and mosaic_takes(x.shape[1], outputs, element_bytes):
            own = mosaic_candidates(len(x), outputs, gated=gated)[0]
        own = own or triton_tiles(generation, element_bytes, len(x), outputs * (1 + gated))
        if isinstance(own, ProductTiles):
            return triton.multiply(left, weights, onto, dtype=dtype, gated=gated, tiles=own, interpret=interpret)
        from pallas_kernels.matrix_product.mosaic import multiply

        weights = [weight if isinstance(weight, Scaled | Transposed) else Transposed(weight.T) for weight in weights]
        lines, start = jax.tree.map(_in_whole_sides, (left, onto))
        return multiply(lines, weights, start, dtype=dtype, gated=gated, tiles=own, interpret=interpret)[: len(x)]

    return [multiply(weights)] if gated else [multiply([weight]) for weight in weights]


def _in_whole_sides(lines: Array) -> Array:
    return jnp.pad(lines, [(0, -len(lines) % SIDE), *[(0, 0)] * (lines.ndim - 1)]) if len(lines) % SIDE else lines
