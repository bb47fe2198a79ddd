"""On a GPU the chunked gated delta rule takes two launches: the solve, and a scan that gives the outputs.

Neither heads nor the columns of a state mix, so a program of the scan carries some columns of one head through whole
trees. It writes every state that it later starts from, and so never waits for another program.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.tables import ChunkTable, Trees
from pallas_kernels.tiles import (
    LARGEST_CHUNK,
    DeltaTiles,
    MosaicScanTiles,
    MosaicSolveTiles,
    TunableTiles,
    delta_tiles,
    on_mosaic,
    target_generation,
)
from pallas_kernels.tuned import chosen_tiles


@partial(jax.jit, static_argnames=["tiles", "interpret", "mosaic"])
def delta_rule(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    states: Float[Array, "slots value_heads key_size value_size"],
    *,
    interpret: bool,
    mosaic: bool = True,
    tiles: TunableTiles | None = None,
) -> tuple[Float[Array, "tokens value_heads value_size"], Float[Array, "slots value_heads key_size value_size"]]:
    """Each back end is imported only if its tiles are chosen, since a release of jax may lack either."""
    if value.size == 0:
        return jnp.zeros(value.shape, jnp.float32), states
    (tokens, _, value_size), key_size = value.shape, key.shape[2]
    narrow = query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2
    if tiles is None and table.chunk_size != LARGEST_CHUNK:
        tiles = delta_tiles(target_generation(), 2 if narrow else 4, table.chunk_size)
    elif tiles is None:
        # The number of tokens has no say, since exact mode needs the same rounding in packs of every length.
        sizes, dtype = (key_size, value_size), query.dtype.name if narrow else "float32"
        tiles = chosen_tiles("delta rule", sizes, dtype, tokens=0, heads=0, mosaic=mosaic, interpret=interpret)
    assert isinstance(tiles, DeltaTiles)
    if tokens < table.chunk_size and on_mosaic(tiles):
        # Mosaic copies whole chunks, and refuses an array that is smaller than a copy.
        query, key, value, log_decay, beta, ends = jax.tree.map(
            lambda x: jnp.pad(x, [(0, table.chunk_size - tokens), *[(0, 0)] * (x.ndim - 1)]),
            (query, key, value, log_decay, beta, table.subtree_end),
        )
        table = replace(table, subtree_end=ends)

    operands = query, key, log_decay, beta, table
    if isinstance(tiles.solve, MosaicSolveTiles):
        from pallas_kernels.delta_rule import mosaic_solve

        solved = mosaic_solve.solve_chunks(*operands, tiles=tiles.solve, interpret=interpret)
    else:
        from pallas_kernels.delta_rule import triton_solve

        solved = triton_solve.solve_chunks(*operands, narrow=narrow, tiles=tiles.solve, interpret=interpret)
    operands = query, key, value, solved, with_trees(table), with_a_slot(states)
    if isinstance(tiles.scan, MosaicScanTiles):
        from pallas_kernels.delta_rule import mosaic_scan

        output, pool = mosaic_scan.scan_trees(*operands, tiles=tiles.scan, interpret=interpret)
    else:
        from pallas_kernels.delta_rule import triton_scan

        output, pool = triton_scan.scan_trees(*operands, tiles=tiles.scan, interpret=interpret)
    # XLA fuses this into whatever reads the output, so neither zeros nor float32 go through memory.
    output = jnp.where(in_a_chunk(table, tokens)[:, None], output[:tokens].astype(jnp.float32), 0)
    return output.reshape(tokens, -1, value_size), pool if len(states) else states


def with_trees(table: ChunkTable) -> ChunkTable:
    """A table that does not list its trees runs as one, in the order of its levels."""
    if table.trees is not None:
        return table
    segments, bounds = jnp.arange(len(table.segment_source), dtype=jnp.int32), jnp.asarray(table.level_segments)
    return replace(table, trees=Trees(segments, bounds[jnp.array([0, -1])], jnp.ones(1, jnp.int32)))


def with_a_slot(states: Array) -> Array:
    """A kernel cannot take an empty array."""
    return states if len(states) else jnp.zeros((1, *states.shape[1:]), states.dtype)


def in_a_chunk(table: ChunkTable, tokens: int) -> Bool[Array, " tokens"]:
    offsets = jnp.arange(tokens)[:, None] - table.chunk_start
    return jnp.any((offsets >= 0) & (offsets < table.chunk_length), axis=1)
