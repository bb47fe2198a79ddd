"""In plain XLA, the products are the library's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

from pallas_kernels.matrix_product.eight_bits import rounded, turned
from pallas_kernels.matrix_product.operands import Scaled, plain


def matrix_products(
    x: Float[Array, "lines inputs"],
    weights: list[Any],
    onto: Array | None,
    narrow: Scaled | None = None,
    *,
    dtype: DTypeLike,
    gated: bool,
    static_bounds: bool = False,
) -> list[Float[Array, "lines _"]]:
    """There is no loop, so `static_bounds` changes nothing. `x` is rounded afresh, since `narrow` has no derivative."""
    if isinstance(weights[0], Scaled):
        sums = _integer_products(turned(x), [weight.values for weight in weights])
        sums = [total * weight.scales for total, weight in zip(sums, weights, strict=True)]
    else:
        sums = [_product(x, plain(weight)) for weight in weights]
    if gated:
        gate, values = sums if len(sums) == 2 else jnp.split(sums[0], 2, axis=1)
        sums = [jax.nn.silu(gate) * values]
    return [(total if onto is None else onto + total).astype(dtype) for total in sums]


def _product(x: Array, weight: Array) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.dot(x, weight.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32)


@jax.custom_jvp
def _integer_products(x: Float[Array, "lines inputs"], matrices: list[Int8[Array, "_ inputs"]]) -> list[Array]:
    values, scales = rounded(x)
    return [jnp.inner(values, matrix, preferred_element_type=jnp.int32) * scales[:, None] for matrix in matrices]


@_integer_products.defjvp
def _ignoring_the_rounding(primals: tuple[Array, list[Array]], tangents: tuple[Array, Any]) -> tuple[Any, Any]:
    """The true derivative of rounding is zero, which would silently hide these products from gradients."""
    return _integer_products(*primals), [_product(tangents[0], matrix.T) for matrix in primals[1]]
