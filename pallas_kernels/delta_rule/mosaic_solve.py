"""Solve all chunks of the delta rule in parallel, in float16 on Hopper. `solved.py` has the formulas."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.solved import Solved, coarse_and_fine
from pallas_kernels.mosaic_ops import SIDE, Ref, Square, Sum, clear_from, launch, load_along, multiply, places, spread
from pallas_kernels.tables import ChunkTable
from pallas_kernels.tiles import MosaicSolveTiles


class _Shared(NamedTuple):
    queries: list[Square]
    """`to_state` leaves through these too."""
    keys: list[Square]
    negated: Square
    """This holds `-A`, and then `to_output`."""
    right: Square
    """This holds the right operand of the next product."""
    faded: Square
    numbers: Ref
    """A number for each row of a matrix becomes one for each column by passing through here."""
    arrived: Ref


def solve_chunks(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    *,
    tiles: MosaicSolveTiles,
    interpret: bool,
) -> Solved:
    (tokens, heads), key_size, chunks = beta.shape, key.shape[2], len(table.chunk_start)
    parts, lanes = key_size // SIDE, min(chunks, pl.cdiv(tiles.programs, heads))
    ends = jnp.full(tokens, tokens) if table.subtree_end is None else table.subtree_end
    # These are read without a mask, so the last chunk needs room after it. They are gathered, because XLA would
    # answer a transpose by laying out the whole projection that they come from by columns.
    lines = jnp.minimum(jnp.arange(tokens + SIDE), tokens - 1) * heads + jnp.arange(heads)[:, None]
    gates = jnp.stack(
        [gate.ravel().at[lines].get(mode="promise_in_bounds") for gate in (log_decay, beta)], dtype=jnp.float32
    )
    square = partial(Square.request, dtype=key.dtype, interpret=interpret)
    shared = _Shared(
        [square() for _ in range(parts)],
        [square() for _ in range(parts)],
        *(square() for _ in range(3)),
        plgpu.SMEM((SIDE,), jnp.float32),
        plgpu.Barrier(num_arrivals=2 * parts),
    )
    return launch(
        partial(_solve, lanes=lanes),
        [Solved.shapes(tokens, heads, chunks, chunk_size=SIDE, key_size=key_size, dtype=key.dtype)],
        [shared],
        name="delta_solve",
        grid={"lane": lanes, "head": heads},
        threads=1,
        interpret=interpret,
    )(query.reshape(tokens, -1), key.reshape(tokens, -1), gates, jnp.pad(ends, (0, SIDE)), table)[0]


def _solve(query: Ref, key: Ref, gates: Ref, ends: Ref, table: Ref, solved: Ref, shared: Ref, *, lanes: int) -> None:
    queries, keys = ([*map(Square.of, granted)] for granted in shared[:2])
    negated, right, faded = map(Square.of, shared[2:5])
    head, lane = lax.axis_index("head"), lax.axis_index("lane")
    key_head = lax.div(head, jnp.int32(solved.to_state[0].shape[1] // key.shape[1]))

    def both_ways(of_rows: Float[Array, " chunk"]) -> tuple[Array, Array]:
        shared.numbers[...] = of_rows
        return spread(of_rows, 0), spread(load_along(shared.numbers, 1), 1)

    def solve(step: Array) -> None:
        chunk = lane + step * lanes
        start, length = table.chunk_start[chunk], table.chunk_length[chunk]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for source, squares in ((query, queries), (key, keys)):
            for part, square in enumerate(squares):
                square.fetch(source, start, key_head * len(keys) + part, shared.arrived)

        row, column, lines = places((SIDE, SIDE), 0), places((SIDE, SIDE), 1), pl.ds(start, SIDE)
        # These loads come first, since one that is written after a step through shared memory would wait for it.
        end, log_decay, beta = (
            load_along(ref, 0) for ref in (ends.at[lines], *(gates.at[i, head, lines] for i in (0, 1)))
        )
        end = both_ways((end - start).astype(jnp.float32))[1]
        continues = (column <= row) & (row < length) & (row.astype(jnp.float32) < end)
        sums, totals = [], []
        for gate in coarse_and_fine(both_ways(log_decay)[1], jnp.round):
            sums.append(jnp.where(continues, gate, 0).sum(1))
            totals.append(jnp.where(column < length, gate, 0).sum(1))
        coarse, fine = map(both_ways, sums)
        decay = jnp.exp((coarse[0] - coarse[1]) + (fine[0] - fine[1]))
        solved.from_start[chunk, head] = jnp.exp(sums[0] + sums[1])
        to_end = jnp.exp((totals[0] - sums[0]) + (totals[1] - sums[1]))
        strength = both_ways(beta)

        plgpu.barrier_wait(shared.arrived)
        clear_from(length, [square.blocks for square in keys])
        with_keys, overlap = multiply(
            *(Sum([(a.blocks, b.blocks.T) for a, b in zip(left, keys, strict=True)]) for left in (keys, queries))
        )
        overlap = jnp.where(continues, overlap * decay, 0).astype(key.dtype)
        lower = jnp.where(continues & (column < row), with_keys * decay * strength[0], 0)
        inverse = _unit_lower_inverse(lower, row ^ column, negated.blocks, right.blocks)
        inverse = jnp.where((row < length) & (column < length), inverse * strength[1], 0)

        right.blocks[...] = inverse.astype(key.dtype)
        faded.blocks[...] = (spread(to_end, 0) * inverse).astype(key.dtype)
        plgpu.commit_smem()
        results = multiply(Sum([(overlap, right.blocks)]), *(Sum([(faded.blocks.T, square.blocks)]) for square in keys))
        for square, result in zip([negated, *queries], results, strict=True):
            square.blocks[...] = result.astype(key.dtype)
        plgpu.commit_smem()
        negated.send(solved.to_output[0], start, length, head)
        for part, square in enumerate(queries):
            square.send(solved.to_state[0], start, length, head * len(keys) + part)

    chunks = table.segment_chunks[table.segment_chunks.shape[0] - 1]
    pl.loop(jnp.int32(0), lax.div(chunks - lane + (lanes - 1), jnp.int32(lanes)))(solve)
    plgpu.wait_smem_to_gmem(0)


def _unit_lower_inverse(
    lower: Float[Array, "chunk chunk"], apart: Int[Array, "chunk chunk"], negated: Ref, right: Ref
) -> Float[Array, "chunk chunk"]:
    """Give `(I + lower)⁻¹`. Each step inverts diagonal blocks twice as large, so repeated keys cannot blow up.

    `apart` is the exclusive or of row and column, whose highest bit is the step at which the two fall into one block.
    """

    def coupling(level: int, matrix: Array) -> Array:
        return jnp.where((apart >= 2**level) & (apart < 2 ** (level + 1)), matrix, 0)

    negated[...] = (-lower).astype(negated.dtype)
    inverse = jnp.where(apart == 0, 1, coupling(0, -lower))
    for level in range(1, SIDE.bit_length() - 1):
        right[...] = blocks = inverse.astype(right.dtype)
        plgpu.commit_smem()
        # The inverse is block diagonal, so masking after this product is the same as masking `negated` before it.
        [coupled] = multiply(Sum([(blocks, negated)]))
        [inverse] = multiply(Sum([(coupling(level, coupled).astype(right.dtype), right)], inverse))
    return inverse
