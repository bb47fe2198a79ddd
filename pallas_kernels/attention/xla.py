"""Blockwise attention in plain XLA: an online softmax over the key blocks that a query block can see."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.loops import repeat
from pallas_kernels.tables import PAGE_SIZE, KeyRanges, Pages

# Queries a block and key blocks a step. Larger steps run faster, and waste more along a mask's edge.
SHORT_STEPS = 128, 4
LONG_STEPS = 256, 8
LONG_FROM = 1024
FLOOR = -1e30  # finite, so that a query which has seen no key yet subtracts no infinity

_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


class _Blocks(NamedTuple):
    """Key blocks of one origin. `place` says where in `keys` and `values` each lies."""

    keys: Float[Array, "pool 64 kv_heads size"]
    values: Float[Array, "pool 64 kv_heads size"]
    place: Int[Array, " blocks"]
    first: Int[Array, "blocks 64"]
    last: Int[Array, "blocks 64"]


class _Softmax(NamedTuple):
    peak: Float[Array, "kv_heads queries"]
    mass: Float[Array, "kv_heads queries"]
    total: Float[Array, "kv_heads queries size"]


def attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
    pages: Pages | None = None,
    *,
    exact: bool = False,
    static_bounds: bool = False,
) -> Float[Array, "tokens heads size"]:
    """`static_bounds` gives loops that have a reverse derivative."""
    tokens, heads, size = query.shape
    kv_heads = key.shape[1]
    group = heads // kv_heads
    if tokens == 0:
        return query
    block, blocks_per_step = (PAGE_SIZE, 1) if exact else LONG_STEPS if tokens >= LONG_FROM else SHORT_STEPS
    block = block if exact else -(-tokens // -(-tokens // block))
    origins = [] if pages is None else [_stored_blocks(pages)]
    origins.append(_own_blocks(key, value, ranges))

    def attend(item: tuple[Array, Array]) -> Array:
        queries, start = item
        # The heads of a group share their keys, so they go into one product as further lines.
        queries = queries.reshape(block, kv_heads, group, size).transpose(1, 2, 0, 3).reshape(kv_heads, -1, size)
        zeros = jnp.zeros(queries.shape[:2], jnp.float32)
        softmax = _Softmax(zeros + FLOOR, zeros, jnp.zeros(queries.shape, jnp.float32))
        for blocks in origins:
            per_step = min(blocks_per_step, len(blocks.place))
            step, steps = _steps(queries, start + jnp.arange(block), blocks, per_step)
            most = -(-len(blocks.place) // per_step) if static_bounds else None
            softmax = repeat(step, softmax, steps, most=most)
        result = softmax.total / jnp.where(softmax.mass > 0, softmax.mass, 1)[..., None]
        return result.reshape(heads, block, size).transpose(1, 0, 2).astype(query.dtype)

    query = _in_blocks(query, block)
    starts = jnp.arange(len(query)) * block
    result = lax.map(jax.checkpoint(attend) if static_bounds else attend, (query, starts))
    return result.reshape(-1, heads, size)[:tokens]


def _steps(
    queries: Float[Array, "kv_heads queries size"], at: Int[Array, " block"], blocks: _Blocks, per_step: int
) -> tuple[Callable[[Array, _Softmax], _Softmax], Array]:
    """The loop over those `blocks` that the queries at positions `at` can see, and its length."""
    kv_heads, _, size = queries.shape
    needed = jnp.any((blocks.first <= at[-1]) & (blocks.last > at[0]) & (blocks.first < blocks.last), axis=1)
    count = needed.sum()
    order = jnp.nonzero(needed, size=len(needed) + per_step, fill_value=0)[0]

    def step(index: Array, softmax: _Softmax) -> _Softmax:
        chosen = lax.dynamic_slice_in_dim(order, index * per_step, per_step)
        listed = index * per_step + jnp.arange(per_step) < count
        first = blocks.first[chosen].reshape(-1)
        last = jnp.where(listed[:, None], blocks.last[chosen], 0).reshape(-1)

        def load(pool: Array) -> Array:
            # Select, never multiply: padding and the unused end of a page may hold NaN.
            lines = pool[blocks.place[chosen]].reshape(-1, kv_heads, size)
            return jnp.where((first < last)[:, None, None], lines, 0).transpose(1, 0, 2)

        seen = (first <= at[:, None]) & (at[:, None] < last)
        scores = _product("hqd,hkd->hqk", queries, load(blocks.keys))
        scores = jnp.where(seen, scores.reshape(-1, *seen.shape) * size**-0.5, -jnp.inf).reshape(scores.shape)
        peak = lax.stop_gradient(jnp.maximum(softmax.peak, scores.max(-1)))
        weights = jnp.exp(scores - peak[..., None])
        fade = jnp.exp(softmax.peak - peak)
        added = _product("hqk,hkd->hqd", weights.astype(queries.dtype), load(blocks.values))
        return _Softmax(peak, softmax.mass * fade + weights.sum(-1), softmax.total * fade[..., None] + added)

    return step, -(-count // per_step)


def _own_blocks(key: Array, value: Array, ranges: KeyRanges) -> _Blocks:
    keys, values, first, last = (_in_blocks(jnp.asarray(x), PAGE_SIZE) for x in (key, value, *ranges))
    return _Blocks(keys, values, jnp.arange(len(keys)), first, last)


def _stored_blocks(pages: Pages) -> _Blocks:
    page, length, first, last = map(jnp.asarray, pages.table)
    last = jnp.where(jnp.arange(PAGE_SIZE) < length[:, None], last[:, None], 0)
    return _Blocks(pages.keys, pages.values, page, jnp.broadcast_to(first[:, None], last.shape), last)


def _in_blocks(array: Array, size: int) -> Array:
    padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])
