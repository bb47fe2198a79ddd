"""Run the RMS norm in plain XLA."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def rms_norm(
    x: Float[Array, "*batch size"],
    gain: Float[Array, " size"],
    *,
    eps: float,
    offset: float = 0.0,
    dtype: DTypeLike,
    static_bounds: bool = False,
) -> Float[Array, "*batch size"]:
    """There is no loop, so `static_bounds` changes nothing."""
    x = x.astype(jnp.float32)
    return (x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * (offset + gain)).astype(dtype)
