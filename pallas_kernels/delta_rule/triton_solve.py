"""Solve all chunks of the delta rule in parallel, with Triton. `solved.py` has the formulas."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.delta_rule.solved import Solved
from pallas_kernels.tables import ChunkTable
from pallas_kernels.tiles import SolveTiles
from pallas_kernels.triton_ops import (
    Ref,
    Span,
    Terms,
    as_matrix,
    launch,
    leading,
    load,
    product,
    side_for,
    split,
    store,
    stride,
)

FORGOTTEN = -128.0
"""The exponential of this log decay is zero in float32."""
GRID = 1024
"""A chunk's sum of multiples of `1 / GRID`, each above `FORGOTTEN`, fits the 24 bits of a float32."""
MOST_PROGRAMS = 2048


def solve_chunks(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    *,
    narrow: bool,
    tiles: SolveTiles,
    interpret: bool,
) -> Solved:
    tokens, heads = beta.shape
    solved = Solved.shapes(
        tokens,
        heads,
        len(table.chunk_start),
        chunk_size=side_for(table.chunk_size),
        key_size=side_for(key.shape[2]),
        dtype=key.dtype if narrow else jnp.bfloat16,
        terms=1 if narrow else 3,
    )
    lanes = lanes_for(table, tokens, heads)
    return launch(
        partial(_solve, key_size=key.shape[2], terms=2 if narrow else 3, lanes=lanes),
        [solved],
        name="delta_solve",
        grid=(heads, lanes),
        warps=tiles.warps,
        stages=1,
        interpret=interpret,
    )(as_matrix(query), as_matrix(key), log_decay, beta, table)[0]


def lanes_for(table: ChunkTable, tokens: int, heads: int) -> int:
    """So many programs share the chunks of one head."""
    return min(len(table.chunk_start), tokens, pl.cdiv(MOST_PROGRAMS, heads))


def key_columns(head: Array, value_heads: int, key: Ref, key_size: int) -> Span:
    """Find the columns of `key` that hold a value head's key head."""
    group = value_heads * key_size // key.shape[1]
    return leading(lax.div(head, jnp.int32(group)) * key_size, side_for(key_size), key_size)


def _coarse_and_fine(gates: Float[Array, " chunk"]) -> tuple[Array, Array]:
    """Split log decays in two, because a plain difference of running sums loses small decays beside large ones.

    The coarse parts lie on a grid, so their sums are exact. The fine parts are all small.
    """
    gates = jnp.where(gates < FORGOTTEN, FORGOTTEN, gates)
    coarse = jnp.ceil(gates * GRID) * (1 / GRID)
    return coarse, gates - coarse


class Chunk(NamedTuple):
    """These are one head's parts of a chunk that need no state, with the letters of `solved.py`."""

    lines: Span
    strength: Float[Array, " chunk"]
    continues: Bool[Array, "chunk chunk"]
    decay: Float[Array, "chunk chunk"]
    from_start: Float[Array, " chunk"]
    to_end: Float[Array, " chunk"]
    fade: Float[Array, ""]
    """This is the decay through the whole chunk."""

    @classmethod
    def load(cls, log_decay: Ref, beta: Ref, table: Ref, chunk: Array, head: Array) -> "Chunk":
        start, size = load(table.chunk_start, chunk), side_for(table.chunk_size)
        lines, (row, column) = leading(start, size, load(table.chunk_length, chunk)), places(size)
        continues, leads_to = row >= column, row <= column
        if table.subtree_end is not None:
            ends = load(table.subtree_end, lines) - start
            continues, leads_to = continues & (row < ends[None, :]), leads_to & (column < ends[:, None])
        gates, strength = (load(ref, lines, head).astype(jnp.float32) for ref in (log_decay, beta))
        parts = _coarse_and_fine(gates)
        coarse, fine = (jnp.where(leads_to, part[:, None], 0).sum(0) for part in parts)
        between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        decay = jnp.exp(jnp.where(continues, between, -jnp.inf))
        totals = [part.sum() for part in parts]
        to_end = jnp.exp((totals[0] - coarse) + (totals[1] - fine))
        return cls(lines, strength, continues, decay, jnp.exp(coarse + fine), to_end, jnp.exp(totals[0] + totals[1]))

    def decayed(self, left: Terms, keys: Terms) -> Float[Array, "chunk chunk"]:
        return product(left, keys, contract=(1, 1)) * self.decay

    def inverse(self, with_keys: Float[Array, "chunk chunk"], terms: int, *, rough: bool = False) -> Array:
        """Give `(I + A)⁻¹`, from `k kᵀ ∘ D`."""
        row, column = places(len(with_keys))
        lower = jnp.where(row > column, with_keys * self.strength[:, None], 0)
        return _unit_lower_inverse(lower, row ^ column, terms, rough)


def places(size: int) -> list[Int[Array, "chunk chunk"]]:
    return [lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in range(2)]


def each_chunk(table: Ref, lanes: int, work: Callable[[Array], None]) -> None:
    stride(pl.program_id(1), lanes, 0, load(table.segment_chunks, table.segment_chunks.shape[0] - 1), work)


def _solve(
    query: Ref, key: Ref, log_decay: Ref, beta: Ref, table: Ref, solved: Ref, *, key_size: int, terms: int, lanes: int
) -> None:
    head, cut = pl.program_id(0), partial(split, dtype=solved.to_state[0].dtype)
    columns = key_columns(head, beta.shape[1], key, key_size)

    def solve(index: Array) -> None:
        chunk = Chunk.load(log_decay, beta, table, index, head)

        def store_terms(refs: list[Ref], matrix: Array) -> None:
            for ref, term in zip(refs, cut(matrix, len(refs)), strict=True):
                store(ref, chunk.lines, Span(head * term.shape[1], term.shape[1]), value=term)

        store(solved.from_start, index, head, Span(0, chunk.lines.size), value=chunk.from_start)
        keys = cut(load(key, chunk.lines, columns), terms)
        with_keys = chunk.decayed(keys, keys)
        overlap = chunk.decayed(cut(load(query, chunk.lines, columns), terms), keys)
        inverse = chunk.inverse(with_keys, terms, rough=key.dtype == jnp.float16) * chunk.strength[None, :]
        store_terms(solved.to_output, product(cut(overlap, terms), cut(inverse, terms)))
        store_terms(solved.to_state, product(cut(chunk.to_end[:, None] * inverse, terms), keys, contract=(0, 0)))

    each_chunk(table, lanes, solve)


def _unit_lower_inverse(
    lower: Float[Array, "chunk chunk"], apart: Int[Array, "chunk chunk"], terms: int, rough: bool
) -> Float[Array, "chunk chunk"]:
    """Estimate `(I + lower)⁻¹` in float16. Unless `rough` will do, a step of Newton's method squares the error.

    Each step of the estimate inverts diagonal blocks twice as large, so repeated keys cannot blow up. `apart` is
    the exclusive or of row and column, whose highest bit is the step at which the two fall into one block.
    """
    size = len(lower)
    identity, negated = (apart == 0).astype(jnp.float32), (-lower).astype(jnp.float16)

    def coupling(level: Array | int) -> Array:
        return jnp.where(apart >> level == 1, negated, jnp.zeros_like(negated))

    def double(level: Array, inverse: Array) -> Array:
        blocks = [inverse.astype(jnp.float16)]
        return product([product(blocks, [coupling(level)]).astype(jnp.float16)], blocks, onto=inverse)

    pairs = identity + coupling(0).astype(jnp.float32)
    inverse = lax.fori_loop(jnp.int32(1), jnp.int32(size.bit_length() - 1), double, pairs)
    if rough:
        return inverse
    estimate = split(inverse, terms)
    residual = product(estimate, split(-lower, terms), onto=identity - inverse)
    return product(split(residual, terms - 1), estimate[: terms - 1], onto=inverse)
