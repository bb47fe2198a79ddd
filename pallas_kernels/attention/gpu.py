"""Choose the tiles for attention on a GPU, and with them the back end."""

from functools import partial

import jax
from jaxtyping import Array, Float

from pallas_kernels.tables import KeyRanges, Pages
from pallas_kernels.tiles import AttentionTiles, MosaicAttentionTiles, TunableTiles, attention_tiles, target_generation
from pallas_kernels.tuned import chosen_tiles


@partial(jax.jit, static_argnames=["exact", "interpret", "mosaic", "tiles"])
def attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
    pages: Pages | None,
    *,
    interpret: bool,
    exact: bool = False,
    mosaic: bool = True,
    tiles: TunableTiles | None = None,
) -> Float[Array, "tokens heads size"]:
    """Each back end is imported only if its tiles are chosen, since a release of jax may lack either."""
    tokens, heads, size = query.shape
    if query.size == 0:
        return query
    if pages is not None and not (len(pages.keys) and len(pages.table.page)):
        pages = None
    narrow = {x.dtype.name for x in (query, key, value, *(pages or ())[:2])} in ({"bfloat16"}, {"float16"})
    if tiles is None and exact:  # It needs the same tiles at every length, and sides that divide 64.
        tiles = attention_tiles(target_generation(), 2 if narrow else 4, size)
    elif tiles is None:
        dtype = query.dtype.name if narrow else "float32"
        tiles = chosen_tiles(
            "attention", (size,), dtype, tokens=tokens, heads=heads, mosaic=mosaic, interpret=interpret
        )

    if isinstance(tiles, MosaicAttentionTiles):
        from pallas_kernels.attention.mosaic import attention

        return attention(query, key, value, ranges, pages, tiles=tiles, interpret=interpret)
    from pallas_kernels.attention import triton

    assert isinstance(tiles, AttentionTiles)
    return triton.attention(
        query, key, value, ranges, pages, tiles=tiles, narrow=narrow, exact=exact, interpret=interpret
    )
