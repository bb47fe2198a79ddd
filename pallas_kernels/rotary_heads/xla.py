"""Normalise, rotate and keep attention's heads in plain XLA."""

from itertools import accumulate

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.loops import map_tokens
from pallas_kernels.rms_norm.xla import rms_norm
from pallas_kernels.rotary_heads.operands import Heads, Pools, Rotated
from pallas_kernels.tables import PAGE_SIZE


def rotary_heads(
    projected: list[Float[Array, "tokens _"]],
    cos_sin: Float[Array, "tokens 2 pairs"],
    gains: Float[Array, "2 size"] | None,
    pools: Pools | None,
    *,
    heads: Heads,
    dtype: str,
    eps: float,
    exact: bool,
    static_bounds: bool = False,
) -> Rotated:
    """Every loop has a fixed length, so `static_bounds` changes nothing."""

    def finish(cos_sin: Array, *parts: Array) -> list[Array]:
        query, *others = parts if len(parts) > 1 else jnp.split(parts[0], [*accumulate(heads.widths[:2])], axis=1)
        query = query.reshape(len(query), heads.heads, -1)[..., : heads.size]
        key, value = (part.reshape(len(part), heads.kv_heads, -1) for part in others)
        if gains is not None:
            query, key = (
                rms_norm(x, gain, eps=eps, dtype=jnp.float32) for x, gain in ((query, gains[0]), (key, gains[1]))
            )
        return [part.astype(dtype) for part in (_rotate(query, cos_sin), _rotate(key, cos_sin), value)]

    # Without the barrier, fusion would compute the cosines and sines again for every head.
    query, key, value = map_tokens(finish, lax.optimization_barrier(cos_sin), *projected, exact=exact)
    return query, key, value, pools and keep(pools, key, value)


def keep(pools: Pools, key: Array, value: Array) -> Pools:
    page, offset = jnp.divmod(pools.places, PAGE_SIZE)
    at = jnp.where(pools.places < 0, len(pools.keys), page), offset
    return Pools(pools.keys.at[at].set(key, mode="drop"), pools.values.at[at].set(value, mode="drop"), pools.places)


def _rotate(
    x: Float[Array, "tokens heads size"], cos_sin: Float[Array, "tokens 2 pairs"]
) -> Float[Array, "tokens heads size"]:
    cos, sin, pairs, x = cos_sin[:, :1], cos_sin[:, 1:], cos_sin.shape[-1], x.astype(jnp.float32)
    low, high, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
