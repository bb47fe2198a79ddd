"""This is the entry point for the products that the GPU's own library cannot do: ordered, gated, or in 8 bits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.matrix_product import xla
from pallas_kernels.matrix_product.eight_bits import Scaled


def matrix_products(
    x: Float[Array, "lines inputs"],
    weights: Sequence[Float[Array, "inputs _"]] | Sequence[Scaled],
    *,
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    kernels: Kernels = "auto",
) -> list[Float[Array, "lines _"]]:
    """Multiply `x` by each weight, in the dtype of `x` or else in 8 bits, and round the sums to `dtype`.

    With `gated`, the weights' outputs are a gate and as many values, and the one result is `silu(gate) * values`.
    In the kernel, a result's bits depend only on its own line of `x` and its own column of a weight. XLA's version
    makes no such promise, since libraries choose their algorithm by shape.
    """
    for weight in weights:
        expect_shape((len(x), weight.values.shape[1] if isinstance(weight, Scaled) else len(weight)), x=x)
    plain, kernel = (partial(one, dtype=jnp.dtype(dtype), gated=gated) for one in (xla.matrix_products, _on_gpu))
    return run_chosen(kernels, plain, kernel, (x, list(weights)), beyond_kernel=None)


@partial(jax.jit, static_argnames=["dtype", "gated", "interpret"])
def _on_gpu(*operands: Any, dtype: DTypeLike, gated: bool, interpret: bool) -> list[Array]:
    from pallas_kernels.matrix_product.triton import matrix_products  # The XLA version must work without Pallas.

    return matrix_products(*operands, dtype=dtype, gated=gated, interpret=interpret)
