"""Blockwise attention in plain XLA: an online softmax over the key blocks that a query block can see.

The heads of a group share their keys, so they go into one product as further lines: a token's lines follow each other.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.loops import repeat
from pallas_kernels.tables import PAGE_SIZE, KeyRanges, Pages

# Queries a block and key blocks a step. Larger steps run faster, and waste more along a mask's edge.
SHORT_STEPS = 128, 4
LONG_STEPS = 256, 8
LONG_FROM = 1024
STORED_QUERIES = 64
MANY_PAGES, FEW_PAGES = 4, 1
GATHERED_KEYS = 256
FLOOR = -1e30  # finite, so that a query which has seen no key yet subtracts no infinity

_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
Lines = Float[Array, "kv_heads lines size"]


class _Blocks(NamedTuple):
    """Key blocks of one origin. `place` says where in `keys` and `values` each lies."""

    keys: Float[Array, "pool 64 kv_heads size"]
    values: Float[Array, "pool 64 kv_heads size"]
    place: Int[Array, " blocks"]
    first: Int[Array, "blocks 64"]
    last: Int[Array, "blocks 64"]


class _Keys(NamedTuple):
    """The keys of one step."""

    keys: Lines
    values: Lines
    first: Int[Array, " keys"]
    last: Int[Array, " keys"]


class _Softmax(NamedTuple):
    peak: Float[Array, "kv_heads lines"]
    mass: Float[Array, "kv_heads lines"]
    total: Lines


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
    (tokens, heads, size), kv_heads = query.shape, key.shape[1]
    if tokens == 0:
        return query
    block, blocks_per_step = (PAGE_SIZE, 1) if exact else LONG_STEPS if tokens >= LONG_FROM else SHORT_STEPS
    blocks = -(-tokens // block)
    block, group = block if exact else -(-tokens // blocks), heads // kv_heads
    lines = _in_blocks(query, block).reshape(-1, kv_heads, group, size).swapaxes(0, 1).reshape(kv_heads, -1, size)
    zeros = jnp.zeros(lines.shape[:2], jnp.float32)
    begun = _Softmax(zeros + FLOOR, zeros, jnp.zeros(lines.shape, jnp.float32))
    origins = []
    if pages is not None and len(pages.table.page):
        if exact or static_bounds:
            origins.append(_stored_blocks(pages))
        else:
            if tokens >= GATHERED_KEYS:
                key, value, ranges, pages = _gather_short_pages(key, value, ranges, pages)
            begun = _over_stored(lines, begun, _stored_blocks(pages), group)
    origins.append(_own_blocks(key, value, ranges))

    def attend(start: Array) -> Array:
        queries, softmax = _window((lines, begun), start * group, block * group)
        for origin in origins:
            per_step = min(blocks_per_step, len(origin.place))
            step, steps = _steps(queries, start + jnp.arange(block), origin, per_step)
            softmax = repeat(step, softmax, steps, most=-(-len(origin.place) // per_step) if static_bounds else None)
        return (softmax.total / jnp.where(softmax.mass > 0, softmax.mass, 1)[..., None]).astype(query.dtype)

    result = lax.map(jax.checkpoint(attend) if static_bounds else attend, jnp.arange(blocks) * block)
    return result.reshape(blocks, kv_heads, block, group, size).swapaxes(1, 2).reshape(-1, heads, size)[:tokens]


def _steps(
    queries: Lines, at: Int[Array, " block"], blocks: _Blocks, per_step: int
) -> tuple[Callable[[Array, _Softmax], _Softmax], Array]:
    """The loop over those `blocks` that the queries at positions `at` can see, and its length."""
    needed = jnp.any((blocks.first <= at[-1]) & (blocks.last > at[0]) & (blocks.first < blocks.last), axis=1)
    count = needed.sum()
    order = jnp.nonzero(needed, size=len(needed) + per_step, fill_value=0)[0]

    def step(index: Array, softmax: _Softmax) -> _Softmax:
        chosen = lax.dynamic_slice_in_dim(order, index * per_step, per_step)
        return _absorb(softmax, queries, at, _load(blocks, chosen, index * per_step + jnp.arange(per_step) < count))

    return step, -(-count // per_step)


def _gather_short_pages(
    key: Array, value: Array, ranges: KeyRanges, pages: Pages
) -> tuple[Array, Array, KeyRanges, Pages]:
    """Move the keys of part-filled pages in among the pack's own, since a step costs as much for one key as for 64."""
    page, length, first, last = map(jnp.asarray, pages.table)
    short = jnp.where((length < PAGE_SIZE) & (first < last), length, 0)
    ends, line = jnp.cumsum(short), jnp.arange(GATHERED_KEYS)
    moved = (short > 0) & (ends <= GATHERED_KEYS)
    entry = jnp.minimum(jnp.sum(ends <= line[:, None], axis=1), len(page) - 1)
    real = moved[entry] & (line < ends[entry])
    place = page[entry], jnp.where(real, line - (ends - short)[entry], 0)
    gathered = pages.keys[place], pages.values[place], first[entry], jnp.where(real, last[entry], 0)
    key, value, *bounds = (jnp.concatenate(pair) for pair in zip(gathered, (key, value, *ranges), strict=True))
    return key, value, KeyRanges(*bounds), pages._replace(table=pages.table._replace(last=jnp.where(moved, 0, last)))


def _over_stored(lines: Lines, softmax: _Softmax, blocks: _Blocks, group: int) -> _Softmax:
    """Each page is loaded once, and meets only the queries that see it, however many prefixes share the pack."""
    tokens, entries = lines.shape[1] // group, jnp.arange(len(blocks.place))
    first, last = blocks.first[:, 0], jnp.minimum(blocks.last[:, 0], tokens)
    # A run is the pages of one prefix: neighbours with the same range.
    opens = (entries == 0) | (first != jnp.roll(first, 1)) | (last != jnp.roll(last, 1))
    offset = entries - lax.cummax(jnp.where(opens, entries, 0))
    run_end = lax.cummin(jnp.where(jnp.roll(opens, -1), entries + 1, len(entries)), reverse=True)
    fills_large_step = run_end - (entries - offset % MANY_PAGES) > MANY_PAGES // 2

    def in_steps(softmax: _Softmax, per_step: int, mine: Array) -> _Softmax:
        leads = mine & (first < last) & (offset % per_step == 0)
        (order,) = jnp.nonzero(leads, size=len(entries))

        def step(index: Array, softmax: _Softmax) -> _Softmax:
            entry = order[index]
            chosen = entry + jnp.arange(per_step)
            keys = _load(blocks, chosen, chosen < run_end[entry])
            return _over_range(lines, softmax, keys, first[entry], last[entry], group)

        return lax.fori_loop(0, leads.sum(), step, softmax)

    return in_steps(in_steps(softmax, MANY_PAGES, fills_large_step), FEW_PAGES, ~fills_large_step)


def _over_range(lines: Lines, softmax: _Softmax, keys: _Keys, first: Array, last: Array, group: int) -> _Softmax:
    tokens = lines.shape[1] // group
    width = min(STORED_QUERIES, tokens)

    def meet(index: Array, softmax: _Softmax) -> _Softmax:
        # The last window is moved back to fit, and leaves alone the queries that the one before it has served.
        fresh = first + index * width
        start = jnp.minimum(fresh, tokens - width)
        queries, part = _window((lines, softmax), start * group, width * group)
        part = _absorb(part, queries, start + jnp.arange(width), keys._replace(first=jnp.maximum(keys.first, fresh)))
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start * group, 1), softmax, part)

    return lax.fori_loop(0, -((first - last) // width), meet, softmax)


def _load(blocks: _Blocks, chosen: Int[Array, " step"], listed: Bool[Array, " step"]) -> _Keys:
    first = blocks.first[chosen].reshape(-1)
    last = jnp.where(listed[:, None], blocks.last[chosen], 0).reshape(-1)

    def lines(pool: Array) -> Array:
        # Select, never multiply: padding and the unused end of a page may hold NaN.
        loaded = pool[blocks.place[chosen]].reshape(-1, *pool.shape[2:])
        return jnp.where((first < last)[:, None, None], loaded, 0).swapaxes(0, 1)

    return _Keys(lines(blocks.keys), lines(blocks.values), first, last)


def _absorb(softmax: _Softmax, queries: Lines, at: Int[Array, " block"], keys: _Keys) -> _Softmax:
    at = jnp.repeat(at, queries.shape[1] // len(at))[:, None]
    scores = _product("hqd,hkd->hqk", queries, keys.keys) * queries.shape[2] ** -0.5
    scores = jnp.where((keys.first <= at) & (at < keys.last), scores, -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(softmax.peak, scores.max(-1)))
    weights = jnp.exp(scores - peak[..., None])
    fade = jnp.exp(softmax.peak - peak)
    added = _product("hqk,hkd->hqd", weights.astype(queries.dtype), keys.values)
    return _Softmax(peak, softmax.mass * fade + weights.sum(-1), softmax.total * fade[..., None] + added)


def _window(arrays: tuple[Lines, _Softmax], start: Array, length: int) -> tuple[Lines, _Softmax]:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, length, 1), arrays)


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
