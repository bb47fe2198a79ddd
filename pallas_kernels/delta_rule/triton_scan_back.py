"""Carry the slope of a loss in the state back through all chunks, from the last to the first."""

from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.solved import Solved
from pallas_kernels.delta_rule.triton_scan import Columns, chunk_states
from pallas_kernels.tables import NO_SLOT, ChunkTable
from pallas_kernels.tiles import ScanTiles
from pallas_kernels.triton_ops import Ref, as_matrix, barrier, launch, load, product, side_for, split, store


def slopes_after(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    of_output: Float[Array, "tokens value_heads value_size"],
    solved: Solved,
    table: ChunkTable,
    of_pool: Float[Array, "slots value_heads key_size value_size"],
    *,
    tiles: ScanTiles,
    interpret: bool,
) -> tuple[
    Float[Array, "chunks value_heads value_size key_size"], Float[Array, "slots value_heads key_size value_size"]
]:
    """Give the slope in the state after each chunk, transposed, and that in the pool as it was before the call.

    Separate trees may add to the slope of one slot, so here they run one after another.
    """
    _, heads, value_size = of_output.shape
    width = min(tiles.columns, side_for(value_size))
    return launch(
        partial(_scan_back, width=width, interpret=interpret),
        (chunk_states(solved, of_pool), ShapeDtypeStruct(of_pool.shape, of_pool.dtype)),
        name="delta_scan_back",
        grid=(pl.cdiv(value_size, width), heads),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
        aliases={0: 1},
    )(of_pool, *map(as_matrix, (query, key, of_output)), solved, table)


def _scan_back(
    _aliased_pool: Ref,
    query: Ref,
    key: Ref,
    of_output: Ref,
    solved: Ref,
    table: Ref,
    of_after: Ref,
    of_pool: Ref,
    *,
    width: int,
    interpret: bool,
) -> None:
    """`dM = to_outputᵀ do + to_state dS`, `dS ← from_start[-1] dS + (from_start q)ᵀ do - (from_start k)ᵀ dM`."""
    own, segments = Columns.of(of_pool, key, width), load(table.level_segments, table.level_segments.shape[0] - 1)
    cut = partial(split, count=len(solved.to_state))

    def step_back(chunk: Array, slope: Array) -> Array:
        lines, (to_output, to_state, from_start), fade = own.load_solved(solved, table, chunk)
        target = load(table.chunk_target, chunk)

        def with_target() -> Array:
            total = slope + own.load_slot(of_pool, target)
            barrier(interpret=interpret)
            # What the slot held before was overwritten, and so has no slope.
            own.store_slot(of_pool, target, jnp.zeros_like(total))
            return total

        total = lax.cond(target != NO_SLOT, with_target, lambda: slope)
        store(of_after, chunk, own.head, own.state_columns, own.state_rows, value=total)
        outputs = load(of_output, lines, own.of_values).T
        missing = product(cut(total), to_state, contract=(1, 1), onto=product(cut(outputs), to_output))
        total = product(cut(outputs * from_start), cut(load(query, lines, own.of_keys)), onto=fade * total)
        return product(cut(-missing * from_start), cut(load(key, lines, own.of_keys)), onto=total)

    def run_segment(done: Array, _: None) -> None:
        segment = segments - 1 - done
        first, end = load(table.segment_chunks, segment), load(table.segment_chunks, segment + 1)
        zero = jnp.zeros((own.state_columns.size, own.state_rows.size), jnp.float32)
        slope = lax.fori_loop(jnp.int32(0), end - first, lambda step, slope: step_back(end - 1 - step, slope), zero)
        # Threads of this program read what others have written, and write what others have read.
        barrier(interpret=interpret)
        source = load(table.segment_source, segment)
        slope += own.load_slot(of_pool, source)
        barrier(interpret=interpret)
        own.store_slot(of_pool, source, slope)
        barrier(interpret=interpret)

    lax.fori_loop(jnp.int32(0), segments, run_segment, None)
