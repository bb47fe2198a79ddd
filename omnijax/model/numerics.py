"""Say in which precision the model computes, and how its work on single tokens is made repeatable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import Kernels
from pallas_kernels.loops import map_tokens
from pallas_kernels.matrix_product.api import matrix_products
from pallas_kernels.matrix_product.operands import Scaled, Transposed, dtype_of, plain
from pallas_kernels.rounding import unfused
from pallas_kernels.tiles import target_device


@dataclass(frozen=True)
class Numerics:
    """This says how products are computed. The residual stream, norms, softmax and decays are float32 regardless."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    exact: bool = False
    kernels: Kernels = "auto"
    mesh: Mesh | None = None
    wide_activations: bool = False
    """A CPU sets this, because XLA would widen a whole bfloat16 pool there to write one page of it."""
    for_gradients: bool = False
    """Gradients take the dtypes of their values, and small ones would vanish in float16."""

    @property
    def activation_dtype(self) -> str:
        """Values pass between a layer's products and kernels in this dtype, and the store's pages have it too."""
        return "float32" if self.wide_activations else self.dtype

    @property
    def fine_dtype(self) -> str:
        """The delta rule and the vision tower take this dtype, since bfloat16's 8 bits would move answers there."""
        return "float16" if self.activation_dtype == "bfloat16" and not self.for_gradients else self.activation_dtype

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def unsplit_kernels(self) -> Kernels:
        """These run an operation that is not mapped over the devices by hand. XLA can split only its own version."""
        return "xla" if self.mesh else self.kernels

    @property
    def runs_kernels(self) -> bool:
        return self.unsplit_kernels != "xla" and (self.kernels != "auto" or target_device() != "cpu")

    @property
    def ordered(self) -> bool:
        """In exact mode, kernels take every sum in a fixed order where they can run."""
        return self.exact and self.runs_kernels

    @property
    def tiled(self) -> bool:
        """Without those kernels, exact mode has XLA work on tiles of one size, in loops."""
        return self.exact and not self.ordered

    @property
    def precision(self) -> lax.Precision:
        """Float32 operands are multiplied in full, or as TF32 on a GPU when the rest is bfloat16 anyway."""
        return lax.Precision.HIGHEST if self.dtype == "float32" else lax.Precision.HIGH


FLOAT32 = Numerics()


def product(
    x: Float[Array, "lines inputs"],
    weight: Float[Array, "inputs outputs"] | Transposed,
    numerics: Numerics,
    result_dtype: DTypeLike = jnp.float32,
) -> Float[Array, "lines outputs"]:
    """The operands are float32 if either the weight or `numerics` is. The sum is always taken in float32.

    The kernel has no TF32, so there `numerics` alone decides.
    """
    if numerics.ordered:
        return kernel_products(x, [weight], numerics, result_dtype)[0]
    dtype = jnp.promote_types(dtype_of(weight), numerics.dtype)
    x, weight = x.astype(dtype), plain(weight).astype(dtype)
    precision = numerics.precision if dtype == jnp.float32 else None
    written = jnp.promote_types(dtype, result_dtype)
    if numerics.for_gradients and written != dtype:
        return _with_narrow_slopes(x, weight).astype(result_dtype)
    return jnp.dot(x, weight, precision=precision, preferred_element_type=written).astype(result_dtype)


@jax.custom_vjp
def _with_narrow_slopes(x: Float[Array, "lines inputs"], weight: Float[Array, "inputs outputs"]) -> Array:
    """The slope of a float32 sum is float32, and would have the backward pass widen the whole weight to meet it."""
    return jnp.dot(x, weight, preferred_element_type=jnp.float32)


_with_narrow_slopes.defvjp(
    lambda *operands: (_with_narrow_slopes(*operands), operands),
    lambda operands, slope: jax.vjp(jnp.dot, *operands)[1](slope.astype(operands[0].dtype)),
)


def kernel_products(
    x: Float[Array, "lines inputs"],
    weights: Sequence[Any],
    numerics: Numerics,
    dtype: DTypeLike,
    *,
    gated: bool = False,
    onto: Float[Array, "lines outputs"] | None = None,
    narrow: Scaled | None = None,
) -> list[Float[Array, "lines _"]]:
    x, kernels = x.astype(numerics.dtype), numerics.unsplit_kernels
    return matrix_products(x, weights, onto, narrow, dtype=dtype, gated=gated, kernels=kernels)


def addend(value: Float[Array, "*shape"], numerics: Numerics) -> Float[Array, "*shape"]:
    """Pass the float32 result of a multiplication through this before adding it to anything."""
    return unfused(value) if numerics.ordered else value


def tokenwise(function: Callable[..., Any], numerics: Numerics, *arrays: Any) -> Any:
    """Apply a function that treats each token apart, in a way that exact mode can repeat bit for bit.

    If `numerics` is `ordered`, the function must leave no sum to XLA's choice: see `product`, `addend` and `RMSNorm`.
    """
    return map_tokens(function, *arrays, exact=numerics.tiled)
