"""The model's last MLP and its final norm are needed only where a pack is read."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from omnijax.model.decoder import DecoderLayer
from omnijax.model.forward import feed_forward
from omnijax.model.norms import RMSNorm
from omnijax.model.numerics import Numerics, tokenwise
from omnijax.model.pack import Pack

READ_TILE = 32
FEW_READS = 128
"""A GPU takes as long over fewer lines, since it has to load the weights anyway."""
SMALLEST_BRANCHING_PACK = 512

Lines = Float[Array, "tokens width"]


def at_reads(layer: DecoderLayer, norm: RMSNorm, x: Lines, pack: Pack, numerics: Numerics) -> Lines:
    """Give the final hidden states at `Pack.reads`. The lines from `Pack.read_count` on may hold anything."""
    on_cpu, on_gpu = (partial(way, layer, norm, pack=pack, numerics=numerics) for way in (tile_by_tile, few_or_all))
    return on_gpu(x) if numerics.ordered else lax.platform_dependent(x, cpu=on_cpu, default=on_gpu)


def tile_by_tile(layer: DecoderLayer, norm: RMSNorm, x: Lines, pack: Pack, numerics: Numerics) -> Lines:
    def tile(index: Array, output: Array) -> Array:
        lines = x[lax.dynamic_slice_in_dim(pack.reads, index * READ_TILE, READ_TILE)]
        # The tile's size is fixed, which is all that exact mode needs.
        hidden = norm(layer.feed_forward(lines, replace(numerics, exact=False)))
        return lax.dynamic_update_slice_in_dim(output, hidden, index * READ_TILE, 0)

    return lax.fori_loop(0, -(-pack.read_count // READ_TILE), tile, jnp.zeros_like(x))


def few_or_all(layer: DecoderLayer, norm: RMSNorm, x: Lines, pack: Pack, numerics: Numerics) -> Lines:
    """A CUDA graph can hold a branch, but a loop with a run-time bound would make the pass wait for the host."""

    def first_reads(count: int, x: Lines) -> Lines:
        lines = feed_forward(layer, x[pack.reads[:count]], numerics)
        return jnp.pad(tokenwise(partial(norm, numerics=numerics), numerics, lines), [(0, len(x) - count), (0, 0)])

    if len(x) < SMALLEST_BRANCHING_PACK or numerics.mesh or numerics.tiled:
        return first_reads(len(x), x)
    return lax.cond(pack.read_count <= FEW_READS, partial(first_reads, FEW_READS), partial(first_reads, len(x)), x)
