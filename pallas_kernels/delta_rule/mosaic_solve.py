"""Solve all chunks of the delta rule in parallel, in float16 on Hopper. `solved.py` has the formulas."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.solved import Solved
from pallas_kernels.mosaic_ops import (
    Ref,
    Square,
    Sum,
    clear_from,
    launch,
    load_along,
    multiply,
    places,
    plgpu,
    spread,
    touch,
)
from pallas_kernels.tables import ChunkTable
from pallas_kernels.tiles import SIDE, MosaicSolveTiles

FORGOTTEN = -32.0
"""A chunk's sum of log decays above this keeps more bits in float32 than the results have in float16."""
LEVELS = np.frexp(np.arange(SIDE)[:, None] ^ np.arange(SIDE))[1]
"""A row and a column first fall into one diagonal block when the blocks have a side of two to this power."""


class _Shared(NamedTuple):
    """Each square serves several turns, so that several programs fit a core."""

    queries: list[Square]
    """The first then holds `tril(q kᵀ ∘ D)`, and `to_state` leaves through them all."""
    keys: list[Square]
    negated: Square
    """This holds `-A`, and then `D[-1] X`."""
    right: Square
    """This holds the right operand of the next product, and `to_output` leaves through it."""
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
    # Programs that find no chunk would crowd the others onto fewer cores.
    parts, lanes = key_size // SIDE, min(chunks, pl.cdiv(tiles.programs, heads), 2 * tokens // SIDE + 1)
    ends = jnp.full(tokens, tokens) if table.subtree_end is None else table.subtree_end
    # These are read without a mask, so the last chunk needs room after it. They are gathered, because XLA would
    # answer a transpose by laying out the whole projection that they come from by columns.
    lines = jnp.minimum(jnp.arange(tokens + SIDE), tokens - 1) * heads + jnp.arange(heads)[:, None]
    gates = jnp.stack(
        [gate.ravel().at[lines].get(mode="promise_in_bounds") for gate in (log_decay, beta)], dtype=jnp.float32
    )
    square = partial(Square.request, 1, dtype=key.dtype, interpret=interpret)
    shared = _Shared(
        [square() for _ in range(parts)],
        [square() for _ in range(parts)],
        square(),
        square(),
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
    )(
        query.reshape(tokens, -1),
        key.reshape(tokens, -1),
        gates,
        jnp.pad(ends, (0, SIDE)),
        LEVELS[None].astype(key.dtype),
        table,
    )[0]


def _solve(
    query: Ref, key: Ref, gates: Ref, ends: Ref, levels: Ref, table: Ref, solved: Ref, shared: Ref, *, lanes: int
) -> None:
    head, lane = lax.axis_index("head"), lax.axis_index("lane")
    key_head = lax.div(head, jnp.int32(solved.to_state[0].shape[1] // key.shape[1]))

    def along_columns(of_rows: Float[Array, " chunk"]) -> Float[Array, "chunk chunk"]:
        shared.numbers[...] = of_rows
        return spread(load_along(shared.numbers, 1), 1)

    def solve(step: Array) -> None:
        # With a zero that it can see, the compiler would keep every mask and address in registers from step to step.
        zero, chunk = step >> 30, lane + step * lanes
        queries, keys = ([Square.of(one).at(zero) for one in granted] for granted in shared[:2])
        negated, right = (Square.of(one).at(zero) for one in shared[2:4])
        start, length = table.chunk_start[chunk], table.chunk_length[chunk]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for source, squares in ((query, queries), (key, keys)):
            for part, square in enumerate(squares):
                square.fetch(source, start, key_head * len(keys) + part, shared.arrived)

        # These loads come first, since one that is written after a step through shared memory would wait for it.
        lines = pl.ds(start, SIDE)
        end, log_decay, beta = (
            load_along(ref, 0) for ref in (ends.at[lines], *(gates.at[i, head, lines] for i in (0, 1)))
        )
        row = (places((SIDE, SIDE), 0).max(1) + zero).astype(jnp.float32)
        real = row < length.astype(jnp.float32)
        log_decay, beta = (jnp.where(real, gate, 0) for gate in (jnp.maximum(log_decay, FORGOTTEN), beta))
        end = along_columns(jnp.minimum(end - start, length).astype(jnp.float32))
        continues = _is_positive(jnp.minimum(spread(row + 1, 0) - along_columns(row), end - spread(row, 0)))
        log_decay = along_columns(log_decay)
        sums, total = (continues * log_decay).sum(1), log_decay.sum(1)
        solved.from_start[chunk, head] = jnp.exp(sums)
        decay = continues * jnp.exp(jnp.minimum(spread(sums, 0) - along_columns(sums), 0))

        def with_keys(left: list[Square]) -> Float[Array, "chunk chunk"]:
            return decay * multiply(Sum([(a.blocks, b.blocks.T) for a, b in zip(left, keys, strict=True)]))[0]

        plgpu.barrier_wait(shared.arrived)
        clear_from(length, [square.blocks for square in keys])
        queries[0].blocks[...] = with_keys(queries).astype(key.dtype)
        joined_at = plgpu.load(levels.at[zero], layout=plgpu.Layout.WGMMA, optimized=False)
        lower = (with_keys(keys) * spread(-beta, 0)).astype(key.dtype)
        inverse = _unit_lower_inverse(lower, joined_at, negated.blocks, right.blocks) * along_columns(beta)

        right.blocks[...] = inverse.astype(key.dtype)
        negated.blocks[...] = (spread(jnp.exp(total - sums), 0) * inverse).astype(key.dtype)
        plgpu.commit_smem()
        pairs = [(queries[0].blocks, right.blocks), *((negated.blocks.T, square.blocks) for square in keys)]
        for square, result in zip([right, *queries], multiply(*(Sum([pair]) for pair in pairs)), strict=True):
            square.blocks[...] = result.astype(key.dtype)
        plgpu.commit_smem()
        right.send(solved.to_output[0], start, length, head)
        for part, square in enumerate(queries):
            square.send(solved.to_state[0], start, length, head * len(keys) + part)

    chunks = table.segment_chunks[table.segment_chunks.shape[0] - 1] + touch(table.chunk_start, table.chunk_length)
    pl.loop(jnp.int32(0), lax.div(chunks - lane + (lanes - 1), jnp.int32(lanes)))(solve)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _is_positive(whole: Array) -> Array:
    """Give 1 or 0 for whole numbers. Arithmetic takes fewer instructions and registers than comparing does."""
    return jnp.minimum(jnp.maximum(whole, 0), 1)


def _unit_lower_inverse(
    lower: Float[Array, "chunk chunk"], joined_at: Float[Array, "chunk chunk"], negated: Ref, right: Ref
) -> Float[Array, "chunk chunk"]:
    """Give `(I - tril(lower, -1))⁻¹`. Each level doubles the inverted blocks, so repeated keys cannot blow up."""

    def at(level: int) -> Array:
        return jnp.maximum(1 - jnp.abs(joined_at - level), 0)

    negated[...] = lower
    inverse = (at(0) + at(1) * lower).astype(jnp.float32)
    for level in range(2, SIDE.bit_length()):
        right[...] = blocks = inverse.astype(right.dtype)
        plgpu.commit_smem()
        # The inverse is block diagonal, so masking after this product is the same as masking `negated` before it.
        [coupled] = multiply(Sum([(blocks, negated)]))
        [inverse] = multiply(Sum([(coupled.astype(right.dtype) * at(level), right)], inverse))
    return inverse
