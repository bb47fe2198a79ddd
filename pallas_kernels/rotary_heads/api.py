"""This is the entry point for the step between an attention layer's projection and its attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.rotary_heads import xla
from pallas_kernels.rotary_heads.operands import Heads, Pools, Rotated
from pallas_kernels.tables import PAGE_SIZE


def rotary_heads(
    projected: Sequence[Float[Array, "tokens _"]],
    cos_sin: Float[Array, "tokens 2 pairs"],
    gains: Float[Array, "2 size"] | None = None,
    pools: Pools | None = None,
    *,
    heads: Heads,
    dtype: str,
    eps: float = 0,
    exact: bool = False,
    kernels: Kernels = "auto",
) -> Rotated:
    """Give queries, keys and values, and the pools with the kept ones written, in place if they are donated.

    `projected` has three arrays, or one that holds them side by side. With `gains`, queries and keys go through an
    RMS norm. Then their leading channels are rotated, with channel `i` paired with `i + pairs`.
    """
    tokens, widths = len(cos_sin), heads.widths if len(projected) > 1 else [sum(heads.widths)]
    for part, width in zip(projected, widths, strict=True):
        expect_shape((tokens, width), projected=part)
    if gains is not None:
        expect_shape((2, heads.size), gains=gains)
    if pools is not None:
        expect_shape((len(pools.keys), PAGE_SIZE, heads.kv_heads, heads.size), keys=pools.keys, values=pools.values)
        expect_shape((tokens,), places=pools.places)
    options = {"heads": heads, "dtype": dtype, "eps": eps}
    plain, kernel = partial(xla.rotary_heads, exact=exact, **options), partial(_on_gpu, **options)
    return run_chosen(kernels, plain, kernel, (list(projected), cos_sin, gains, pools), beyond_kernel=None)


@partial(jax.jit, static_argnames=["heads", "dtype", "eps", "interpret"])
def _on_gpu(*operands: Any, heads: Heads, dtype: str, eps: float, interpret: bool) -> Rotated:
    from pallas_kernels.rotary_heads.triton import rotary_heads  # The XLA version must work without Pallas.

    return rotary_heads(*operands, heads=heads, dtype=dtype, eps=eps, interpret=interpret)
