"""This is the entry point for an RMS norm that sums in one order, however many lines it is given."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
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


@partial(jax.jit, static_argnames=["eps", "dtype", "interpret"])
def _on_gpu(*operands: Any, eps: float, dtype: DTypeLike, interpret: bool) -> Array:
    from pallas_kernels.rms_norm.triton import rms_norm  # The XLA version must work without Pallas.

    return rms_norm(*operands, eps=eps, dtype=dtype, interpret=interpret)
