"""This is flash attention under the range mask for Hopper. One thread fetches keys and values while others attend.

The attending threads share each tile. They take heads of one group where they can, and else adjacent blocks of queries.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float
from msgspec import structs

from pallas_kernels.attention.visits import OWN_MASKED, OWN_WHOLE, STORED_MASKED, STORED_WHOLE, plan_visits
from pallas_kernels.mosaic_ops import (
    Queue,
    Ref,
    Sum,
    clear_from,
    divide_registers,
    full,
    launch,
    load_along,
    multiply,
    places,
    spread,
    tiles_of,
)
from pallas_kernels.tables import PAGE_SIZE, KeyRanges, Pages, Table
from pallas_kernels.tiles import SIDE, MosaicAttentionTiles

FLOOR = -1e30  # It is finite, so that a query which has seen no key yet subtracts no infinity.


class _Softmax(NamedTuple):
    peak: Float[Array, " queries"]
    mass: Float[Array, " queries"]
    total: Float[Array, "queries size"]


class _Operands(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    ranges: Ref
    pages: Ref
    visits: Ref


class _Shared(NamedTuple):
    queries: Ref
    """The results leave through these too."""
    keys: Ref
    values: Ref
    key_queue: Ref
    value_queue: Ref
    arrived: Ref
    """Each thread has one of these barriers for the copies that it waits for itself."""
    turns: Ref


def attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
    pages: Pages | None,
    *,
    tiles: MosaicAttentionTiles,
    interpret: bool,
) -> Float[Array, "tokens heads size"]:
    tokens, heads, size = query.shape
    if pages is not None:
        pages = Pages(*(pool.reshape(len(pool) * PAGE_SIZE, -1) for pool in pages[:2]), pages.table)
        tiles = structs.replace(tiles, keys=PAGE_SIZE)
    by_heads = (heads // key.shape[1]) % tiles.threads == 0
    block = SIDE if by_heads else SIDE * tiles.threads

    def padded(array: Table) -> Array:
        return jnp.pad(array, [(0, -tokens % max(block, tiles.keys)), *[(0, 0)] * (array.ndim - 1)])

    # A tile is fetched whole, and a weight of zero would not hide a NaN in its padding.
    value = jnp.where((ranges.first < ranges.last)[:, None, None], value, 0)
    query, key, value = (padded(part.reshape(tokens, -1)) for part in (query, key, value))
    ranges = KeyRanges(*map(padded, ranges))
    visits = plan_visits(ranges, pages and pages.table, queries=block, keys=tiles.keys, exact=False)
    stored, queue = (
        tiles_of((tiles.stages, tiles.keys, size), key.dtype),
        partial(Queue.request, tiles.stages, copies=1),
    )
    shared = _Shared(
        tiles_of((tiles.threads, SIDE, size), query.dtype),
        stored,
        stored,
        queue(users=tiles.threads),
        queue(users=tiles.threads),
        plgpu.Barrier(num_barriers=tiles.threads + 1),
        plgpu.Barrier(num_barriers=tiles.threads),
    )
    output = launch(
        partial(_program, tiles=tiles, by_heads=by_heads),
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        [shared],
        name="masked_attention",
        # Heads vary fastest, so that the programs which read the same keys run at the same time.
        grid={"block": len(visits.tiles), "head": heads // tiles.threads if by_heads else heads},
        threads=tiles.threads + 1,
        interpret=interpret,
    )(_Operands(query, key, value, ranges, pages, visits))
    return output[:tokens].reshape(tokens, heads, size)


def _program(operands: _Operands, output: Ref, shared: _Shared, *, tiles: MosaicAttentionTiles, by_heads: bool) -> None:
    shared = shared._replace(
        key_queue=Queue(*shared.key_queue, tiles.stages), value_queue=Queue(*shared.value_queue, tiles.stages)
    )
    # Late blocks see most keys, so they start first.
    block = operands.visits.tiles.shape[0] - 1 - lax.axis_index("block")
    thread, head = lax.axis_index("thread"), lax.axis_index("head") * (tiles.threads if by_heads else 1)

    @pl.when(thread == tiles.threads)
    def _() -> None:
        if tiles.threads > 1:
            divide_registers(fetching=True)
        group = operands.query.shape[1] // operands.key.shape[1]
        _fetch(operands, shared, block, lax.div(head, jnp.int32(group)), shared.arrived.at[tiles.threads])

    @pl.when(thread < tiles.threads)
    def _() -> None:
        if tiles.threads > 1:
            divide_registers(fetching=False)
        own_head, own_block = (head + thread, block) if by_heads else (head, block * tiles.threads + thread)
        _attend(operands, output, shared, block, own_block * SIDE, own_head, tiles.take_turns)


def _own_start(operands: _Operands, tile: Array, keys: int) -> Array:
    """The pack's own tiles are numbered after the stored ones."""
    return (tile - (operands.visits.tiles.shape[1] - operands.key.shape[0] // keys)) * keys


def _fetch(operands: _Operands, shared: _Shared, block: Array, kv_head: Array, arrived: Ref) -> None:
    _, key, value, _, pages, visits = operands
    _, keys, size = shared.keys.shape

    def start(source: Ref, line: Array, target: Ref, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(source.at[pl.ds(line, keys), pl.ds(kv_head * size, size)], target, barrier)

    def fetch(source: Ref, line: Array, ring: Ref, queue: Queue, step: Array) -> None:
        stage, filled = queue.claim(step)
        start(source, line, ring.at[stage], filled)

    def fetch_part(line: Array, length: Array, step: Array) -> None:
        stage, filled = shared.value_queue.claim(step)
        start(pages.values, line, shared.values.at[stage], arrived)
        plgpu.barrier_wait(arrived)
        clear_from(length, [shared.values.at[stage, :, pl.ds(column, SIDE)] for column in range(0, size, SIDE)])
        plgpu.barrier_arrive(filled)

    def stored_tile(step: Array) -> None:
        entry = visits.tiles[block, step]
        line, length = pages.table.page[entry] * PAGE_SIZE, pages.table.length[entry]
        fetch(pages.keys, line, shared.keys, shared.key_queue, step)
        pl.when(length >= PAGE_SIZE)(lambda: fetch(pages.values, line, shared.values, shared.value_queue, step))
        pl.when(length < PAGE_SIZE)(lambda: fetch_part(line, length, step))

    def own_tile(step: Array) -> None:
        line = _own_start(operands, visits.tiles[block, step], keys)
        fetch(key, line, shared.keys, shared.key_queue, step)
        fetch(value, line, shared.values, shared.value_queue, step)

    stored, steps = visits.ends[block, STORED_MASKED], visits.ends[block, OWN_MASKED]
    if pages is not None:
        pl.loop(jnp.int32(0), stored)(stored_tile)
    pl.loop(stored, steps)(own_tile)
    shared.key_queue.close(steps)
    shared.value_queue.close(steps)


def _attend(
    operands: _Operands, output: Ref, shared: _Shared, block: Array, start: Array, head: Array, take_turns: bool
) -> None:
    query, _, _, ranges, pages, visits = operands
    thread, (_, keys, size) = lax.axis_index("thread"), shared.keys.shape
    shape, scale = (SIDE, keys), size**-0.5 * math.log2(math.e)
    queries, place = shared.queries.at[thread], (pl.ds(start, SIDE), pl.ds(head * size, size))
    plgpu.copy_gmem_to_smem(query.at[place], queries, shared.arrived.at[thread])

    # With turns, one thread's softmax runs during the other's products.
    def await_turn() -> None:
        if take_turns:
            plgpu.barrier_wait(shared.turns.at[thread])

    def end_turn() -> None:
        if take_turns:
            plgpu.barrier_arrive(shared.turns.at[1 - thread])

    def sees(kind: int, step: Array) -> Bool[Array, "queries keys"]:
        tile, at = visits.tiles[block, step], start + places(shape, 0)
        if kind == STORED_MASKED:
            table = pages.table
            return (table.first[tile] <= at) & (at < table.last[tile]) & (places(shape, 1) < table.length[tile])
        lines = pl.ds(_own_start(operands, tile, keys), keys)
        first, last = (spread(load_along(bound.at[lines], 1), 1, shape) for bound in ranges)
        return (first <= at) & (at < last)

    def absorb(kind: int, step: Array, softmax: _Softmax) -> _Softmax:
        stage = shared.key_queue.take(step)
        [scores] = multiply(Sum([(queries, shared.keys.at[stage].T)]), meanwhile=end_turn)
        shared.key_queue.release(stage)
        if kind in (STORED_MASKED, OWN_MASKED):
            scores = jnp.where(sees(kind, step), scores, -jnp.inf)
        peak = jnp.maximum(softmax.peak, scores.max(1))
        weights, fade = jnp.exp2((scores - spread(peak, 0, shape)) * scale), jnp.exp2((softmax.peak - peak) * scale)
        mass, total = softmax.mass * fade + weights.sum(1), softmax.total * spread(fade, 0, (SIDE, size))
        # The barrier keeps the compiler from moving this arithmetic into the turn.
        weights, mass, total = lax.optimization_barrier((weights.astype(query.dtype), mass, total))
        shared.value_queue.take(step)
        await_turn()
        [total] = multiply(Sum([(weights, shared.values.at[stage])], total))
        shared.value_queue.release(stage)
        return _Softmax(peak, mass, total)

    softmax = _Softmax(full((SIDE,), FLOOR), full((SIDE,), 0), full((SIDE, size), 0))
    plgpu.barrier_wait(shared.arrived.at[thread])
    pl.when(thread == 1)(await_turn)
    for kind in (STORED_WHOLE, STORED_MASKED) * (pages is not None) + (OWN_WHOLE, OWN_MASKED):
        first = visits.ends[block, kind - 1] if kind else jnp.int32(0)
        softmax = lax.fori_loop(first, visits.ends[block, kind], partial(absorb, kind), softmax)
    pl.when(thread == 0)(end_turn)

    first, last = (spread(load_along(bound.at[place[0]], 0), 0, (SIDE, size)) for bound in ranges)
    share = spread(1 / jnp.where(softmax.mass == 0, 1, softmax.mass), 0, (SIDE, size))
    queries[...] = jnp.where(first < last, softmax.total * share, 0).astype(query.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(queries, output.at[place])
    plgpu.wait_smem_to_gmem(0)
