"""This is the entry point for the step between a delta layer's projection and its delta rule."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.short_conv import xla
from pallas_kernels.short_conv.operands import Heads, Past, Tails
from pallas_kernels.tables import Table


def short_conv(
    x: Float[Array, "tokens columns"],
    past: Past,
    taps: Float[Array, "width channels"],
    tails: Tails | None = None,
    *,
    heads: Heads,
    dtype: str,
    exact: bool = False,
    kernels: Kernels = "auto",
) -> tuple[
    Float[Array, "tokens key_heads key_size"],
    Float[Array, "tokens key_heads key_size"],
    Float[Array, "tokens value_heads value_size"],
    Float[Table, "lines channels"],
]:
    """Convolve each channel along a token's ancestors, apply SiLU, and give queries, keys and values.

    The fourth result is `past.stored` with the `tails` written, in place if it is donated.
    Keys have length 1 and queries `key_size ** -0.5`. Any columns of `x` after the channels are
    ignored, so that a joined projection need not be cut first. `taps` are float32, oldest first.
    """
    if x.shape[1] < heads.channels:
        raise ValueError(f"x has {x.shape[1]} columns; the heads need {heads.channels}")
    expect_shape((len(taps), heads.channels), taps=taps)
    expect_shape((len(x), len(taps) - 1), history=past.history)
    expect_shape((len(past.stored), heads.channels), stored=past.stored)
    if tails is not None:
        expect_shape((len(tails.sources),), targets=tails.targets)
    plain, kernel = (
        partial(xla.short_conv, heads=heads, dtype=dtype, exact=exact),
        partial(_on_gpu, heads=heads, dtype=dtype),
    )
    return run_chosen(kernels, plain, kernel, (x, past, taps, tails), beyond_kernel=None)


@partial(jax.jit, static_argnames=["heads", "dtype", "interpret"])
def _on_gpu(*operands: Any, heads: Heads, dtype: str, interpret: bool) -> tuple[Array, ...]:
    from pallas_kernels.short_conv.triton import short_conv  # The XLA version must work without Pallas.

    return short_conv(*operands, heads=heads, dtype=dtype, interpret=interpret)
