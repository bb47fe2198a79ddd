"""This is the entry point for an RMS norm that sums in one order, however many lines it is given."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.matrix_product.eight_bits import GROUP, rounded, turned
from pallas_kernels.matrix_product.operands import Scaled
from pallas_kernels.rms_norm import xla


def rms_norm(
    x: Float[Array, "lines *heads size"],
    gain: Float[Array, " size"],
    *,
    eps: float,
    offset: float = 0.0,
    dtype: DTypeLike = jnp.float32,
    kernels: Kernels = "auto",
) -> Float[Array, "lines *heads size"]:
    """Divide the last axis by its root mean square, multiply it by `offset + gain` in float32, and round to `dtype`.

    In the kernel, a line's bits depend neither on its place nor on the number of lines. XLA's version makes no such
    promise, since XLA chooses how to reduce by shape.
    """
    expect_shape(x.shape[-1:], gain=gain)
    options = {"eps": eps, "offset": offset, "dtype": jnp.dtype(dtype)}
    plain, kernel = (partial(version, **options) for version in (xla.rms_norm, _on_gpu))
    return run_chosen(kernels, plain, kernel, (x, gain), beyond_kernel=None)


def rms_norm_and_round(
    x: Float32[Array, "lines size"],
    gain: Float[Array, " size"],
    *,
    eps: float,
    offset: float = 0.0,
    dtype: DTypeLike,
    keeps_wide: bool = True,
    kernels: Kernels,
) -> tuple[Float[Array, "lines size"] | None, Scaled]:
    """Give the norm if it `keeps_wide`, and the same as a product in 8 bits takes it. `GROUP` must divide the size."""
    expect_shape((x.shape[1] // GROUP * GROUP,), gain=gain)

    def plain(x: Array, gain: Array, **_: bool) -> tuple[Array | None, Scaled]:
        normed = xla.rms_norm(x, gain, eps=eps, offset=offset, dtype=dtype)
        return normed if keeps_wide else None, rounded(turned(normed))

    kernel = partial(_rounding_on_gpu, eps=eps, offset=offset, dtype=jnp.dtype(dtype), keeps_wide=keeps_wide)
    return run_chosen(kernels, plain, kernel, (x, gain), beyond_kernel=None)


@partial(jax.jit, static_argnames=["eps", "offset", "dtype", "keeps_wide", "interpret"])
def _rounding_on_gpu(*operands: Any, **options: Any) -> tuple[Array | None, Scaled]:
    from pallas_kernels.matrix_product.triton_rounding import norm_and_round

    return norm_and_round(*operands, **options)


@partial(jax.jit, static_argnames=["eps", "offset", "dtype", "interpret"])
def _on_gpu(*operands: Any, **options: Any) -> Array:
    from pallas_kernels.rms_norm.triton import rms_norm  # The XLA version must work without Pallas.

    return rms_norm(*operands, **options)
