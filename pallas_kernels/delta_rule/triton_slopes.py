"""Give a loss's slopes in the tokens of all chunks in parallel, from each chunk's state and the slope after it.

With the letters of `solved.py`, `G` and `E` the decays from a chunk's start and to its end, and `T = (I + A)⁻¹`:
`M = v - G k S`, `U = T β M`, `o = G q S + tril(q kᵀ ∘ D) U`, and `S ← G[-1] S + (E k)ᵀ U`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.triton_solve import Chunk, each_chunk, key_columns, lanes_for, places
from pallas_kernels.tables import ChunkTable
from pallas_kernels.tiles import target_generation
from pallas_kernels.triton_ops import (
    Ref,
    Span,
    Terms,
    as_matrix,
    barrier,
    launch,
    leading,
    load,
    part_of,
    product,
    side_for,
    split,
    store,
)

COLUMNS = {2: 32, 4: 16}
"""A step takes so many columns of the values, by bytes an element."""
LARGEST_KEY_OF_THREE_TERMS = 64
"""Larger float32 keys are split in two terms, since a third would not fit Ada's shared memory."""


class Tokens(NamedTuple):
    query: Any
    key: Any
    value: Any
    log_decay: Any
    beta: Any


class _Sums(NamedTuple):
    """These slopes are sums over the columns of the values. The last two are in the decays' logarithms."""

    overlap: Array
    lower: Array
    strength: Array
    from_start: Array
    to_end: Array


def token_slopes(
    tokens: Tokens,
    table: ChunkTable,
    of_output: Float[Array, "tokens value_heads value_size"],
    before: Float[Array, "chunks value_heads value_size key_size"],
    of_after: Float[Array, "chunks value_heads value_size key_size"],
    *,
    interpret: bool,
) -> Tokens:
    """Each slope is a matrix, with columns for every value head. Tokens outside every chunk are left unwritten."""
    (count, heads, value_size), key_size = of_output.shape, before.shape[3]
    lanes, widths = lanes_for(table, count, heads), (key_size, key_size, value_size, 1, 1)
    dtypes = [*[before.dtype] * 3, jnp.float32, jnp.float32]
    slopes = Tokens(
        *(ShapeDtypeStruct((count, heads * side), dtype) for side, dtype in zip(widths, dtypes, strict=True))
    )
    return launch(
        partial(_program, lanes=lanes, interpret=interpret),
        [slopes, slopes.value],
        name="delta_slopes",
        grid=(heads, lanes),
        warps=4 if target_generation() == "hopper" and before.dtype.itemsize == 2 else 8,
        stages=1,
        interpret=interpret,
    )(Tokens(*map(as_matrix, tokens)), table, as_matrix(of_output), before, of_after)[0]


def _program(
    tokens: Ref,
    table: Ref,
    of_output: Ref,
    before: Ref,
    of_after: Ref,
    slopes: Ref,
    faded_updates: Ref,
    *,
    lanes: int,
    interpret: bool,
) -> None:
    """The columns of the values are gone through three times, since one loop's sums would not fit the registers."""
    (_, heads, value_size, key_size), head, element_bytes = before.shape, pl.program_id(0), before.dtype.itemsize
    # Repeated keys make large terms cancel in products with `T`, so those take at least two terms.
    terms = 1 if element_bytes == 2 else 3 if key_size <= LARGEST_KEY_OF_THREE_TERMS else 2
    cut, finely = partial(split, count=terms), partial(split, count=max(terms, 2))
    by_rows, by_columns = (partial(product, contract=(axis, axis)) for axis in (1, 0))
    width = min(COLUMNS[element_bytes], side_for(value_size))
    # The start is a traced zero, since newer Pallas refuses a fixed slice that overhangs, even under a mask.
    state_rows, size = leading(head * 0, side_for(key_size), key_size), side_for(table.chunk_size)
    shared_keys, own_keys = key_columns(head, heads, tokens.key, key_size), state_rows._replace(start=head * key_size)
    zeros = partial(jnp.zeros, dtype=jnp.float32)

    def run(index: Array) -> None:
        chunk, (row, column) = Chunk.load(tokens.log_decay, tokens.beta, table, index, head), places(size)
        strength, from_start, to_end = chunk.strength[:, None], chunk.from_start[:, None], chunk.to_end[:, None]

        def vectors(ref: Ref) -> Terms:
            return cut(load(ref, chunk.lines, shared_keys))

        def over_columns(step: Callable[..., Any], first: Any) -> Any:
            def one(part: Array, sums: Any) -> Any:
                columns = part_of(value_size, width, part)
                states = (load(ref, index, head, columns, state_rows) for ref in (before, of_after))
                return step(sums, (chunk.lines, columns._replace(start=head * value_size + columns.start)), *states)

            return lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(value_size, width)), one, first)

        def in_values(sums: _Sums, tile: tuple[Span, Span], state: Array, of_state: Array) -> _Sums:
            keys, outputs = vectors(tokens.key), cut(load(of_output, *tile))
            known, through_state = from_start * by_rows(keys, cut(state)), to_end * by_rows(keys, cut(of_state))
            missing = load(tokens.value, *tile).astype(jnp.float32) - known
            updates = product(inverse, finely(strength * missing))
            of_weighted = by_columns(inverse, finely(by_columns(overlap, outputs, onto=through_state)))
            store(slopes.value, *tile, value=strength * of_weighted)
            store(faded_updates, *tile, value=to_end * updates)
            return _Sums(
                by_rows(outputs, cut(updates), onto=sums.overlap),
                by_rows(cut(-of_weighted), cut(updates), onto=sums.lower),
                sums.strength + (of_weighted * missing).sum(1),
                sums.from_start - (strength * of_weighted * known).sum(1),
                sums.to_end + (updates * through_state).sum(1),
            )

        def in_queries(total: Array, tile: tuple[Span, Span], state: Array, _: Array) -> Array:
            return product(cut(load(of_output, *tile)), cut(state), onto=total)

        def in_keys(sums: tuple[Array, Array], tile: tuple[Span, Span], state: Array, of_state: Array) -> Any:
            total = product(cut(-from_start * load(slopes.value, *tile)), cut(state), onto=sums[0])
            total = product(cut(load(faded_updates, *tile)), cut(of_state), onto=total)
            return total, sums[1] + (state.astype(jnp.float32) * of_state).sum()

        keys = vectors(tokens.key)
        inverse = finely(chunk.inverse(chunk.decayed(keys, keys), max(terms, 2)))
        overlap = cut(chunk.decayed(vectors(tokens.query), keys))
        sums = over_columns(in_values, _Sums(*[zeros((size, size))] * 2, *[zeros(size)] * 3))
        # The threads go on to read what others have just written.
        barrier(interpret=interpret)

        # Loading the decays again costs less than keeping them in registers.
        decay, keys = Chunk.load(tokens.log_decay, tokens.beta, table, index, head).decay, vectors(tokens.key)
        of_overlap, of_lower = sums.overlap * decay, jnp.where(row > column, sums.lower * decay, 0)
        of_strength = of_lower * by_rows(keys, keys)
        store(slopes.beta, chunk.lines, head, value=sums.strength + of_strength.sum(1))
        # A token's decay to itself is 1, and its two slopes would cancel only up to rounding.
        of_decays = (
            jnp.where(row > column, of_overlap * by_rows(vectors(tokens.query), keys), 0) + strength * of_strength
        )
        of_sums, of_lower = sums.from_start + of_decays.sum(1) - of_decays.sum(0), strength * of_lower
        of_overlap, of_lower = cut(of_overlap), cut(of_lower)

        of_query = from_start * over_columns(in_queries, zeros((size, state_rows.size)))
        of_sums += (of_query * load(tokens.query, chunk.lines, shared_keys)).sum(1)
        store(slopes.query, chunk.lines, own_keys, value=product(of_overlap, vectors(tokens.key), onto=of_query))

        of_key, of_fade = over_columns(in_keys, (by_columns(of_overlap, vectors(tokens.query)), zeros(())))
        keys = vectors(tokens.key)
        store(
            slopes.key,
            chunk.lines,
            own_keys,
            value=product(of_lower, keys, onto=by_columns(of_lower, keys, onto=of_key)),
        )
        of_gates = jnp.where(chunk.continues, of_sums[:, None], 0) + jnp.where(row < column, sums.to_end[:, None], 0)
        store(slopes.log_decay, chunk.lines, head, value=of_gates.sum(0) + chunk.fade * of_fade)

    each_chunk(table, lanes, run)
