"""Choose the tiles for a product on a GPU, and with them the back end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.eight_bits import Scaled, outputs_of
from pallas_kernels.matrix_product.tiles import MosaicProductTiles, ProductTiles, mosaic_tiles, triton_tiles
from pallas_kernels.tiles import has_mosaic, target_generation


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
    """Each back end is imported only here, since the XLA version must work without them."""
    from pallas_kernels.matrix_product import triton, triton_rounding

    eight_bits, generation = isinstance(weights[0], Scaled), target_generation()
    left = (narrow or triton_rounding.round_lines(x, interpret=interpret)) if eight_bits else x
    element_bytes = 1 if eight_bits else max(part.dtype.itemsize for part in (x, *weights))

    def multiply(weights: list[Any]) -> Array:
        own, outputs = tiles, sum(map(outputs_of, weights))
        if not own and mosaic and not interpret and has_mosaic(generation):
            own = mosaic_tiles(*x.shape, outputs, element_bytes, jnp.dtype(dtype).itemsize, gated=gated)
        own = own or triton_tiles(generation, element_bytes, len(x), outputs)
        if isinstance(own, ProductTiles):
            return triton.multiply(left, weights, onto, dtype=dtype, gated=gated, tiles=own, interpret=interpret)
        from pallas_kernels.matrix_product.mosaic import multiply

        return multiply(left, weights, onto, dtype=dtype, gated=gated, tiles=own, interpret=interpret)

    return [multiply(weights)] if gated else [multiply([weight]) for weight in weights]
