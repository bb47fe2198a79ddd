"""On a GPU, a program takes one line, so every line goes through the same instructions in the same threads."""

from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.triton_ops import Ref, launch, leading, load, store

VALUES_A_WARP = 512
MOST_WARPS = 8


def rms_norm(
    x: Float[Array, "lines *heads size"],
    gain: Float[Array, " size"],
    *,
    eps: float,
    offset: float,
    dtype: DTypeLike,
    interpret: bool,
) -> Float[Array, "lines *heads size"]:
    by_heads = x.reshape(len(x), -1, len(gain))
    heads, size = map(pl.next_power_of_2, by_heads.shape[1:])
    return launch(
        partial(_normalise, tile=(heads, size), eps=eps, offset=offset),
        ShapeDtypeStruct(by_heads.shape, dtype),
        name="rms_norm",
        grid=(len(x),),
        warps=min(pl.cdiv(heads * size, VALUES_A_WARP), MOST_WARPS),
        stages=1,
        interpret=interpret,
    )(by_heads, gain).reshape(x.shape)


def _normalise(x: Ref, gain: Ref, result: Ref, *, tile: tuple[int, int], eps: float, offset: float) -> None:
    line = pl.program_id(0)
    # The start is a traced zero, since newer Pallas refuses a fixed slice that overhangs, even under a mask.
    heads, columns = (leading(line * 0, side, count) for side, count in zip(tile, x.shape[1:], strict=True))
    values = load(x, line, heads, columns).astype(jnp.float32)
    scales = lax.rsqrt((values * values).sum(1) * (1 / x.shape[2]) + eps)
    store(result, line, heads, columns, value=values * scales[:, None] * (offset + load(gain, columns))[None, :])
