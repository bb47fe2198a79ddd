"""Scan the trees of the delta rule in float16 on Hopper. One thread fetches chunks ahead while another advances.

`M = v - from_start k S`, `o = from_start q S + to_output M`, `S ← from_start[-1] S + to_stateᵀ M`. All of it is
computed transposed, so that whatever depends on the state is a left operand, and never leaves the registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.solved import Solved
from pallas_kernels.mosaic_ops import (
    Queue,
    Ref,
    Square,
    Sum,
    clear_from,
    full,
    launch,
    load_along,
    load_transposed,
    multiply,
    places,
    plgpu,
    spread,
    store_transposed,
    tiles_of,
    touch,
)
from pallas_kernels.tables import NO_SLOT, ChunkTable
from pallas_kernels.tiles import SIDE, MosaicScanTiles

State = list[Float[Array, "columns keys"]]
"""A program holds `SIDE` columns of one head's state, as a square for each `SIDE` of its rows."""


class _Chunk(NamedTuple):
    """Each field has the squares of one chunk."""

    query: Ref
    key: Ref
    value: Ref
    to_output: Ref
    to_state: Ref


def scan_trees(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    solved: Solved,
    table: ChunkTable,
    pool: Float[Array, "slots value_heads key_size value_size"],
    *,
    tiles: MosaicScanTiles,
    interpret: bool,
) -> tuple[Float[Array, "tokens value_width"], Float[Array, "slots value_heads key_size value_size"]]:
    """Tokens outside every chunk are left unwritten."""
    (tokens, heads, value_size), rows = value.shape, key.shape[2] // SIDE
    parts, counts = value_size // SIDE, _Chunk(rows, rows, 1, 1, rows)
    lanes = min(len(table.segment_source), max(1, tiles.programs // (parts * heads)))
    sources = _Chunk(*(x.reshape(tokens, -1) for x in (query, key, value, *solved.to_output, *solved.to_state)))
    square, states = partial(Square.request, dtype=key.dtype, interpret=interpret), jax.new_ref(pool)
    output = launch(
        partial(_program, states=states, lanes=lanes, stages=tiles.stages),
        jax.ShapeDtypeStruct(sources.value.shape, value.dtype),
        [
            _Chunk(*([square(tiles.stages) for _ in range(count)] for count in counts)),
            plgpu.SMEM((tiles.stages, SIDE), jnp.float32),
            square(),
            [tiles_of((SIDE, SIDE), jnp.float32) for _ in range(rows)],
            Queue.request(tiles.stages, copies=sum(counts) + 1, users=1),
        ],
        name="delta_scan",
        grid={"lane": lanes, "head": heads, "part": parts},
        threads=2,
        interpret=interpret,
    )(sources, solved.from_start, table)
    return output, jax.freeze(states)


def _program(
    sources: _Chunk,
    from_start: Ref,
    table: Ref,
    output: Ref,
    ring: _Chunk,
    decays: Ref,
    results: Ref,
    last_source: list[Ref],
    barriers: tuple[Ref, Ref],
    *,
    states: Ref,
    lanes: int,
    stages: int,
) -> None:
    ring = _Chunk(*([*map(Square.of, granted)] for granted in ring))
    results, queue = Square.of(results), Queue(*barriers, stages)
    _, heads, key_size, value_size = states.shape
    head, part, rows = lax.axis_index("head"), lax.axis_index("part"), range(key_size // SIDE)
    value_square = head * (value_size // SIDE) + part

    def in_slot(slot: Array) -> list[Ref]:
        return [states.at[slot, head, pl.ds(row * SIDE, SIDE), pl.ds(part * SIDE, SIDE)] for row in rows]

    def fetch(chunk: Array, step: Array) -> Array:
        start, key_square = table.chunk_start[chunk], lax.div(head, jnp.int32(heads * key_size // sources.key.shape[1]))
        firsts = _Chunk(key_square * len(rows), key_square * len(rows), value_square, head, head * len(rows))
        stage, filled = queue.claim(step)
        for source, squares, first in zip(sources, ring, firsts, strict=True):
            for index, square in enumerate(squares):
                square.at(stage).fetch(source, start, first + index, filled)
        plgpu.copy_gmem_to_smem(from_start.at[chunk, head], decays.at[stage], filled)
        return step + 1

    def advance(chunk: Array, carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        step, held, state = carry
        start, length, target = table.chunk_start[chunk], table.chunk_length[chunk], table.chunk_target[chunk]
        stage = queue.take(step)
        operands = _Chunk(*([square.blocks.at[stage] for square in squares] for squares in ring))
        result, state = _advance(state, operands, decays.at[stage], length)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        store_transposed(results.blocks, result)
        plgpu.commit_smem()
        queue.release(stage)
        results.send(output, start, length, value_square)

        @pl.when(target != NO_SLOT)
        def _() -> None:
            for square, own in zip(in_slot(target), state, strict=True):
                store_transposed(square, own)

        return step + 1, jnp.where(target == held, NO_SLOT, held), state

    def chunks_of(segment: Array) -> tuple[Array, Array]:
        return table.segment_chunks[segment], table.segment_chunks[segment + 1]

    def fetch_segment(segment: Array, step: Array) -> Array:
        return lax.fori_loop(*chunks_of(segment), fetch, step)

    def advance_segment(segment: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Siblings follow each other, so the state that they start from is kept at hand. `held` names its slot."""
        (step, held), source = carry, table.segment_source[segment]

        @pl.when((source != NO_SLOT) & (source != held))
        def _() -> None:
            for copy, own in zip(last_source, [*map(load_transposed, in_slot(source))], strict=True):
                copy[...] = own

        state = lax.cond(
            source != NO_SLOT,
            lambda: [plgpu.load(copy, layout=plgpu.Layout.WGMMA) for copy in last_source],
            lambda: [full((SIDE, SIDE), 0) for _ in rows],
        )
        return lax.fori_loop(*chunks_of(segment), advance, (step, source, state))[:2]

    @pl.when(lax.axis_index("thread") == 0)
    def _() -> None:
        _walk(table, lanes, advance_segment, (jnp.int32(0), jnp.int32(NO_SLOT)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    @pl.when(lax.axis_index("thread") == 1)
    def _() -> None:
        queue.close(_walk(table, lanes, fetch_segment, jnp.int32(0)))


def _walk(table: Ref, lanes: int, run_segment: Callable[[Array, Any], Any], first: Any) -> Any:
    """Run the segments of this lane's trees in order. Each gets what the one before gave."""
    trees = table.trees
    lane = lax.axis_index("lane") + touch(*trees, table.segment_chunks, table.chunk_start)

    def run_tree(turn: Array, carry: Any) -> Any:
        tree = lane + turn * lanes
        bounds = trees.bounds[tree], trees.bounds[tree + 1]
        return lax.fori_loop(*bounds, lambda place, carry: run_segment(trees.segments[place], carry), carry)

    turns = lax.div(trees.count[0] - lane + (lanes - 1), jnp.int32(lanes))
    return lax.fori_loop(jnp.int32(0), turns, run_tree, first)


def _advance(state: State, chunk: _Chunk, decays: Ref, length: Array) -> tuple[Float[Array, "columns tokens"], State]:
    """Lines from `length` on belong to other chunks or to none, and may hold anything."""
    dtype = chunk.key[0].dtype
    clear_from(length, chunk.to_state)
    before = [square.astype(dtype) for square in state]
    known, recalled = multiply(
        *(Sum([(a, b.T) for a, b in zip(before, right, strict=True)]) for right in (chunk.key, chunk.query))
    )
    from_start, fade = spread(load_along(decays, 1), 1), decays[length - 1]
    missing = load_transposed(chunk.value[0]).astype(jnp.float32) - from_start * known
    missing = jnp.where(places((SIDE, SIDE), 1) < length, missing, 0).astype(dtype)
    result, *state = multiply(
        Sum([(missing, chunk.to_output[0].T)], from_start * recalled),
        *(Sum([(missing, right)], fade * square) for square, right in zip(state, chunk.to_state, strict=True)),
    )
    return result, state
