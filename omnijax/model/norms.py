"""These norms work on each token apart, in float32. Attribute names are those of the published checkpoints."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from omnijax.model.numerics import FLOAT32, Numerics
from pallas_kernels.matrix_product.eight_bits import GROUP
from pallas_kernels.matrix_product.operands import Scaled
from pallas_kernels.rms_norm import xla
from pallas_kernels.rms_norm.api import rms_norm, rms_norm_and_round


class Normed(NamedTuple):
    """This is the input of a layer's first products."""

    wide: Float[Array, "lines width"]
    narrow: Scaled | None = None
    """The norm's kernel may have rounded it to 8 bits already."""


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, offset: float) -> None:
        self.weight = nnx.Param(jnp.full(width, 1 - offset, jnp.float32))
        self.eps = eps
        self.offset = offset

    def gain(self) -> Float[Array, " width"]:
        return self.offset + self.weight[...]

    def __call__(
        self, x: Float[Array, "*batch width"], numerics: Numerics = FLOAT32, read_as: DTypeLike = jnp.float32
    ) -> Float[Array, "*batch width"]:
        """XLA fuses a later cast by itself. The kernel has to be told that its result will be `read_as` a dtype."""
        weight, eps, offset = self.weight[...], self.eps, self.offset
        if numerics.ordered:
            return rms_norm(x, weight, eps=eps, offset=offset, dtype=read_as, kernels=numerics.kernels)
        return xla.rms_norm(x, weight, eps=eps, offset=offset, dtype=jnp.float32)

    def for_products(self, x: Float[Array, "lines width"], numerics: Numerics, *, narrow: bool, wide: bool) -> Normed:
        """The products read it in 8 bits, or in more, or both. XLA drops what nothing reads, but not half a kernel."""
        apart = self(x, numerics, read_as=numerics.dtype)
        if not narrow or not numerics.runs_kernels or x.shape[1] % GROUP:
            return Normed(apart)
        together, rounded = rms_norm_and_round(
            x,
            self.weight[...],
            eps=self.eps,
            offset=self.offset,
            dtype=numerics.dtype,
            keeps_wide=wide,
            kernels=numerics.kernels,
        )
        return Normed(apart if together is None else together, rounded)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "lines width"]) -> Float[Array, "lines width"]:
        x -= jnp.mean(x, axis=-1, keepdims=True)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight[...] + self.bias[...]
