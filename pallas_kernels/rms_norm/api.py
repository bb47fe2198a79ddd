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
    dtype: DTypeLike = jnp.float32,
    kernels: Kernels = "auto",
) -> Float[Array, "lines *heads size"]:
    """Divide the last axis by its root mean square and multiply it by `gain`, in float32, and round to `dtype`.

    In the kernel, a line's bits depend neither on its place nor on the number of lines. XLA's version makes no such
    promise, since XLA chooses how to reduce by shape.
    """
    expect_shape(x.shape[-1:], gain=gain)
    plain, kernel = (partial(version, eps=eps, dtype=jnp.dtype(dtype)) for version in (xla.rms_norm, _on_gpu))
    return run_chosen(kernels, plain, kernel, (x, gain), beyond_kernel=None)


def rms_norm_and_round(
    x: Float32[Array, "lines size"], gain: Float[Array, " size"], *, eps: float, dtype: DTypeLike, kernels: Kernels
) -> tuple[Float[Array, "lines size"], Scaled]:
    """Give the norm, and the same as a product in 8 bits takes it. The size must be a multiple of `GROUP`."""
    expect_shape((x.shape[1] // GROUP * GROUP,), gain=gain)

    def plain(x: Array, gain: Array, **_: bool) -> tuple[Array, Scaled]:
        normed = xla.rms_norm(x, gain, eps=eps, dtype=dtype)
        return normed, rounded(turned(normed))

    kernel = partial(_rounding_on_gpu, eps=eps, dtype=jnp.dtype(dtype))
    return run_chosen(kernels, plain, kernel, (x, gain), beyond_kernel=None)


@partial(jax.jit, static_argnames=["eps", "dtype", "interpret"])
def _rounding_on_gpu(*operands: Any, eps: float, dtype: DTypeLike, interpret: bool) -> tuple[Array, Scaled]:
    from pallas_kernels.matrix_product.triton_rounding import norm_and_round

    return norm_and_round(*operands, eps=eps, dtype=dtype, interpret=interpret)


@partial(jax.jit, static_argnames=["eps", "dtype", "interpret"])
def _on_gpu(*operands: Any, eps: float, dtype: DTypeLike, interpret: bool) -> Array:
    from pallas_kernels.rms_norm.triton import rms_norm  # The XLA version must work without Pallas.

    return rms_norm(*operands, eps=eps, dtype=dtype, interpret=interpret)
