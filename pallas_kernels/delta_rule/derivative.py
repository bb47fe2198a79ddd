"""A GPU differentiates the delta rule in four launches: the solve, a scan each way, and the slopes in the tokens."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.delta_rule.gpu import in_a_chunk, with_a_slot, with_trees
from pallas_kernels.delta_rule.triton_scan import states_before
from pallas_kernels.delta_rule.triton_scan_back import slopes_after
from pallas_kernels.delta_rule.triton_slopes import Tokens, token_slopes
from pallas_kernels.delta_rule.triton_solve import solve_chunks
from pallas_kernels.tiles import ScanTiles, SolveTiles, delta_tiles, target_generation


@partial(jax.jit, static_argnames="interpret")
def slopes(operands: tuple[Any, ...], cotangents: tuple[Array, Array], *, interpret: bool) -> tuple[Any, ...]:
    """Give the slope in each operand of `gated_delta_rule`, from those in its two results."""
    (*given, table, states), (of_output, of_states) = operands, cotangents
    if of_output.size == 0:
        return *map(jnp.zeros_like, given), None, of_states
    # Small slopes would vanish in float16.
    narrow = all(part.dtype == jnp.bfloat16 for part in given[:3])
    query, key, value, of_output = (x.astype(jnp.bfloat16 if narrow else jnp.float32) for x in (*given[:3], of_output))
    tiles = delta_tiles(target_generation(), query.dtype.itemsize, table.chunk_size)
    assert isinstance(tiles.solve, SolveTiles)
    assert isinstance(tiles.scan, ScanTiles)
    solved = solve_chunks(query, key, *given[3:], table, narrow=narrow, tiles=tiles.solve, interpret=interpret)
    scan: dict[str, Any] = {"tiles": tiles.scan, "interpret": interpret}
    before = states_before(key, value, solved, with_trees(table), with_a_slot(states), **scan)
    of_after, of_pool = slopes_after(query, key, of_output, solved, table, with_a_slot(of_states), **scan)
    found = token_slopes(Tokens(query, key, value, *given[3:]), table, of_output, before, of_after, interpret=interpret)

    def like(operand: Array, slope: Array) -> Array:
        """A key head's slope is the sum of those from its value heads."""
        real = jnp.where(in_a_chunk(table, len(slope))[:, None], slope.astype(jnp.float32), 0)
        return real.reshape(*operand.shape[:2], -1, *operand.shape[2:]).sum(2).astype(operand.dtype)

    return *map(like, given, found), None, of_pool[: len(states)]
