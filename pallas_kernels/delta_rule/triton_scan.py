"""Scan the trees of the delta rule chunk by chunk, with Triton."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.solved import Solved
from pallas_kernels.delta_rule.triton_solve import key_columns
from pallas_kernels.tables import NO_SLOT, ChunkTable
from pallas_kernels.tiles import ScanTiles
from pallas_kernels.triton_ops import (
    Ref,
    Span,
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
    stride,
)

# This is several times what the largest GPU runs at once. More would gain nothing, and idle ones must stay cheap.
MOST_PROGRAMS = 1024


def scan_trees(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    solved: Solved,
    table: ChunkTable,
    pool: Float[Array, "slots value_heads key_size value_size"],
    *,
    tiles: ScanTiles,
    interpret: bool,
) -> tuple[Float[Array, "tokens value_width"], Float[Array, "slots value_heads key_size value_size"]]:
    """Tokens outside every chunk are left unwritten."""
    output = ShapeDtypeStruct(as_matrix(value).shape, _result_dtype(solved))
    return _launch(query, key, value, solved, table, pool, output, tiles, interpret)


def states_before(
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    solved: Solved,
    table: ChunkTable,
    pool: Float[Array, "slots value_heads key_size value_size"],
    *,
    tiles: ScanTiles,
    interpret: bool,
) -> Float[Array, "chunks value_heads value_size key_size"]:
    """Give the state before each chunk, transposed, in place of the outputs."""
    return _launch(None, key, value, solved, table, pool, chunk_states(solved, pool), tiles, interpret)[0]


def chunk_states(solved: Solved, pool: Array) -> ShapeDtypeStruct:
    _, heads, key_size, value_size = pool.shape
    return ShapeDtypeStruct((len(solved.from_start), heads, value_size, key_size), _result_dtype(solved))


def _result_dtype(solved: Solved) -> Any:
    return solved.to_state[0].dtype if len(solved.to_state) == 1 else jnp.float32


def _launch(
    query: Array | None,
    key: Array,
    value: Array,
    solved: Solved,
    table: ChunkTable,
    pool: Array,
    output: ShapeDtypeStruct,
    tiles: ScanTiles,
    interpret: bool,
) -> tuple[Array, Array]:
    tokens, heads, value_size = value.shape
    width = min(tiles.columns, side_for(value_size))
    parts = pl.cdiv(value_size, width)
    lanes = min(len(table.segment_source), tokens, pl.cdiv(MOST_PROGRAMS, parts * heads))
    return launch(
        partial(_scan, width=width, lanes=lanes, interpret=interpret),
        (output, ShapeDtypeStruct(pool.shape, pool.dtype)),
        name="delta_states" if query is None else "delta_scan",
        grid=(parts, heads, lanes),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
        aliases={0: 1},
    )(pool, *jax.tree.map(as_matrix, (query, key, value)), solved, table)


class Columns(NamedTuple):
    """A program carries these columns of one head's state."""

    head: Array
    state_rows: Span
    state_columns: Span
    of_keys: Span
    of_values: Span

    @classmethod
    def of(cls, states: Ref, key: Ref, width: int) -> "Columns":
        (_, heads, key_size, value_size), head = states.shape, pl.program_id(1)
        # The start is a traced zero, since newer Pallas refuses a fixed slice that overhangs, even under a mask.
        rows, columns = leading(head * 0, side_for(key_size), key_size), part_of(value_size, width, pl.program_id(0))
        of_values = columns._replace(start=head * value_size + columns.start)
        return cls(head, rows, columns, key_columns(head, heads, key, key_size), of_values)

    def load_slot(self, states: Ref, slot: Array) -> Float[Array, "columns keys"]:
        """Without a slot, the result is zero."""
        columns = self.state_columns._replace(valid=self.state_columns.valid_where(slot != NO_SLOT))
        return load(states, jnp.maximum(slot, 0), self.head, self.state_rows, columns).astype(jnp.float32).T

    def store_slot(self, states: Ref, slot: Array, state: Float[Array, "columns keys"]) -> None:
        pl.when(slot != NO_SLOT)(
            lambda: store(states, slot, self.head, self.state_rows, self.state_columns, value=state.T)
        )

    def load_solved(self, solved: Ref, table: Ref, chunk: Array) -> tuple[Span, Solved, Array]:
        """Give a chunk's lines, what was solved for it, and the decay through all of it."""
        size, length = side_for(table.chunk_size), load(table.chunk_length, chunk)
        lines = leading(load(table.chunk_start, chunk), size, length)

        def matrix(ref: Ref) -> Array:
            side = ref.shape[1] // solved.from_start.shape[1]
            return load(ref, lines, Span(self.head * side, side))

        from_start = load(solved.from_start, chunk, self.head, Span(0, size))[None, :]
        own = Solved([*map(matrix, solved.to_output)], [*map(matrix, solved.to_state)], from_start)
        return lines, own, load(solved.from_start, chunk, self.head, length - 1)


def _scan(
    _aliased_states: Ref,
    query: Ref,
    key: Ref,
    value: Ref,
    solved: Ref,
    table: Ref,
    output: Ref,
    states: Ref,
    *,
    width: int,
    lanes: int,
    interpret: bool,
) -> None:
    """`M = v - from_start k S`, `o = from_start q S + to_output M`, `S ← from_start[-1] S + to_stateᵀ M`.

    All of it is computed transposed. Whatever depends on the state is then the left operand of each product, which
    the tensor cores take from registers, and the right operands can be fetched a chunk ahead.
    """
    own, trees, terms = Columns.of(states, key, width), table.trees, len(solved.to_state)
    by_rows, cut = partial(product, contract=(1, 1)), partial(split, dtype=solved.to_state[0].dtype)

    def advance(chunk: Array, state: Array) -> Array:
        (lines, (to_output, to_state, from_start), fade), before = (
            own.load_solved(solved, table, chunk),
            cut(state, terms),
        )

        def recall(ref: Ref) -> Array:
            return from_start * by_rows(before, cut(load(ref, lines, own.of_keys), terms))

        # With repeated keys these are large and cancel, so in bfloat16 the outputs need a second term of them.
        missing = cut(load(value, lines, own.of_values).T.astype(jnp.float32) - recall(key), max(terms, 2))
        if query is None:
            store(output, chunk, own.head, own.state_columns, own.state_rows, value=state)
        else:
            result = by_rows(missing, to_output, onto=recall(query))
            store(output, lines, own.of_values, value=result.astype(output.dtype).T)
        state = product(missing[:terms], to_state, onto=fade * state)
        own.store_slot(states, load(table.chunk_target, chunk), state)
        return state

    def run_segment(place: Array, _: None) -> None:
        segment = load(trees.segments, place)
        source = load(table.segment_source, segment)
        # Other threads of this program may have only just written the source.
        barrier(interpret=interpret)
        chunks = load(table.segment_chunks, segment), load(table.segment_chunks, segment + 1)
        lax.fori_loop(*chunks, advance, own.load_slot(states, source))

    def run_tree(tree: Array) -> None:
        lax.fori_loop(load(trees.bounds, tree), load(trees.bounds, tree + 1), run_segment, None)

    stride(pl.program_id(2), lanes, 0, load(trees.count, 0), run_tree)
