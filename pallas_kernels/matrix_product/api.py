"""This is the entry point for products that are ordered, gated, in 8 bits, or faster than the GPU library's."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.matrix_product import gpu, xla
from pallas_kernels.matrix_product.operands import Scaled, Transposed, Weight, outputs_of, shape_of
from pallas_kernels.matrix_product.tiles import LEAST_WORK, adds_faster, mosaic_takes
from pallas_kernels.tiles import has_mosaic, target_generation


def matrix_products(
    x: Float[Array, "lines inputs"],
    weights: Sequence[Weight],
    onto: Float32[Array, "lines outputs"] | None = None,
    narrow: Scaled | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    kernels: Kernels = "auto",
) -> list[Float[Array, "lines _"]]:
    """Multiply `x` by each weight, in the dtype of `x` or else in 8 bits, and round the sums to `dtype`.

    With `gated`, the weights' outputs are a gate and as many values, and the one result is `silu(gate) * values`.
    A lone float32 result can be added `onto` an array. A result's bits in the kernel depend only on its own
    line of `x` and its own column of a weight. XLA's version makes no such promise, since it chooses by shape.
    `narrow` is `x` in 8 bits, if an earlier kernel has made that already.
    """
    for weight in weights:
        expect_shape((len(x), shape_of(weight)[0]), x=x)
    if onto is not None:
        expect_shape((len(x), sum(map(outputs_of, weights)) // (1 + gated)), onto=onto)
    options = {"dtype": jnp.dtype(dtype), "gated": gated}
    plain = partial(xla.matrix_products, **options)
    kernel = partial(gpu.matrix_products, mosaic=kernels != "triton", **options)
    return run_chosen(kernels, plain, kernel, (x, list(weights), onto, narrow), beyond_kernel=None)


def wants_transposed(weight: Float[Array, "inputs outputs"], kernels: Kernels) -> bool:
    """Say whether the kernel that runs here would take this weight as a `Transposed` one."""
    return weight.dtype == jnp.bfloat16 and mosaic_takes(*weight.shape, 2) and runs_mosaic(kernels)


def beats_the_library(lines: int, weight: Weight, kernels: Kernels, *, gated: bool) -> bool:
    """Say whether a product in bfloat16 is faster here than the library's: a gated one, or else one that is added."""
    if not isinstance(weight, Transposed) or lines * weight.values.size < LEAST_WORK or not runs_mosaic(kernels):
        return False
    return gated or adds_faster(lines, outputs_of(weight))


def runs_mosaic(kernels: Kernels) -> bool:
    return kernels in ("auto", "pallas") and has_mosaic(target_generation())
