"""This is the entry point for the products that the GPU's own library cannot do: ordered, gated, or in 8 bits."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.matrix_product import gpu, xla
from pallas_kernels.matrix_product.eight_bits import Scaled, outputs_of
from pallas_kernels.matrix_product.tiles import mosaic_tiles
from pallas_kernels.tiles import has_mosaic, target_generation


def matrix_products(
    x: Float[Array, "lines inputs"],
    weights: Sequence[Float[Array, "inputs _"]] | Sequence[Scaled],
    onto: Float32[Array, "lines outputs"] | None = None,
    narrow: Scaled | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    exact: bool = False,
    kernels: Kernels = "auto",
) -> list[Float[Array, "lines _"]]:
    """Multiply `x` by each weight, in the dtype of `x` or else in 8 bits, and round the sums to `dtype`.

    With `gated`, the weights' outputs are a gate and as many values, and the one result is `silu(gate) * values`.
    A lone float32 result can be added `onto` an array. With `exact`, a result's bits in the kernel depend only on its
    own line of `x` and its own column of a weight. XLA's version makes no such promise, since it chooses by shape.
    `narrow` is `x` in 8 bits, if an earlier kernel has made that already.
    """
    for weight in weights:
        expect_shape((len(x), weight.values.shape[1] if isinstance(weight, Scaled) else len(weight)), x=x)
    if onto is not None:
        expect_shape((len(x), sum(map(outputs_of, weights)) // (1 + gated)), onto=onto)
    options = {"dtype": jnp.dtype(dtype), "gated": gated}
    plain = partial(xla.matrix_products, **options)
    kernel = partial(gpu.matrix_products, mosaic=not exact and kernels != "triton", **options)
    return run_chosen(kernels, plain, kernel, (x, list(weights), onto, narrow), beyond_kernel=None)


def gates_faster(lines: int, weight: Float[Array, "inputs outputs"], kernels: Kernels) -> bool:
    """Say whether a gated product in 16 bits is faster here than the library's product with a gate after it."""
    fits = weight.dtype.itemsize == 2 and mosaic_tiles(lines, *weight.shape, 2, 2, gated=True) is not None
    return fits and kernels in ("auto", "pallas") and has_mosaic(target_generation())
