"""On a GPU, a program takes one head's block of tokens from their projection to finished operands."""

from functools import partial, reduce

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.short_conv.operands import NO_LINE, UNIT_EPS, Heads, Past, Tails
from pallas_kernels.tiles import CONV_TILES
from pallas_kernels.triton_ops import Ref, Span, gather, launch, leading, load, part_of, scatter, side_for, silu, store


def short_conv(
    x: Float[Array, "tokens columns"],
    past: Past,
    taps: Float[Array, "width channels"],
    tails: Tails | None,
    *,
    heads: Heads,
    dtype: str,
    interpret: bool,
) -> tuple[Array, ...]:
    """The programs after those of the tokens copy the tails."""
    tokens, block = len(x), CONV_TILES.tokens
    shapes = [(heads.key_heads, heads.key_size)] * 2 + [(heads.value_heads, heads.value_size)]
    pools = [past.stored] if len(past.stored) else []
    tails = tails if pools and tails and len(tails.sources) else None
    written = [ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools if tails]
    written, results = launch(
        partial(_convolve, heads=heads, block=block),
        (written, [ShapeDtypeStruct((tokens, count * size), dtype) for count, size in shapes]),
        name="short_conv",
        grid=(
            2 * heads.key_heads + heads.value_heads,
            pl.cdiv(tokens, block) + pl.cdiv(len(tails.sources) if tails else 0, block),
        ),
        warps=CONV_TILES.warps,
        stages=1,
        interpret=interpret,
        aliases={0: 0} if tails else {},
    )(pools, x, past.history, past.first_stored, taps, tails)
    stored = written[0] if tails else jnp.asarray(past.stored)
    return *(result.reshape(tokens, *shape) for result, shape in zip(results, shapes, strict=True)), stored


def _convolve(
    pools: list[Ref],
    x: Ref,
    history: Ref,
    first_stored: Ref,
    taps: Ref,
    tails: Ref,
    written: list[Ref],
    results: list[Ref],
    *,
    heads: Heads,
    block: int,
) -> None:
    (tokens, reach), head, (query, key, value) = history.shape, pl.program_id(0), results
    lines, beyond = part_of(tokens, block, pl.program_id(1)), pl.program_id(1) - pl.cdiv(tokens, block)
    stored: Ref = next(iter(written or pools), None)

    def from_store(place: Array, columns: Span) -> Array:
        return gather(stored, load(first_stored, 0) + (NO_LINE - 1) - place, place < NO_LINE, columns)

    def keep(columns: Span) -> None:
        own = part_of(tails.sources.shape[0], block, beyond)
        sources, targets = load(tails.sources, own), load(tails.targets, own)
        wanted = own.valid_where(targets != NO_LINE)
        kept = gather(x, sources, wanted & (sources >= 0), columns).astype(jnp.float32) + from_store(sources, columns)
        scatter(stored, load(first_stored, 0) + targets, wanted, columns, kept)

    def activated(first: Array, size: int) -> Float[Array, "block size"]:
        columns = leading(first, side_for(size), size)
        earlier = [load(history, lines, back) for back in range(reach)]
        weights = [load(taps, back, columns)[None, :] for back in range(reach + 1)]
        own = [gather(x, place, lines.valid_where(place >= 0), columns) for place in earlier]

        def weigh(past: list[Array]) -> Array:
            pairs = zip([*past, load(x, lines, columns)], weights, strict=True)
            terms = (line.astype(jnp.float32) * weight for line, weight in pairs)
            return sum(terms, start=next(terms))

        def with_stored() -> Array:
            kept = (from_store(place, columns) for place in earlier)
            return weigh([line.astype(jnp.float32) + other for line, other in zip(own, kept, strict=True)])

        if stored is None or not reach:
            total = weigh(own)
        else:
            # Only the first few tokens after a stored prefix reach into it.
            total = lax.cond(reduce(jnp.minimum, earlier).min() < NO_LINE, with_stored, lambda: weigh(own))
        return silu(total)

    def columns_of(index: Array, size: int) -> Span:
        return leading(index * size, side_for(size), size)

    @pl.when((beyond < 0) & (head < 2 * heads.key_heads))
    def _() -> None:
        mixed, size = activated(head * heads.key_size, heads.key_size), heads.key_size
        unit = mixed * lax.rsqrt((mixed * mixed).sum(1) + UNIT_EPS)[:, None]
        is_query = head < heads.key_heads
        pl.when(is_query)(lambda: store(query, lines, columns_of(head, size), value=unit * size**-0.5))
        pl.when(~is_query)(lambda: store(key, lines, columns_of(head - heads.key_heads, size), value=unit))

    @pl.when((beyond < 0) & (head >= 2 * heads.key_heads))
    def _() -> None:
        index, size = head - 2 * heads.key_heads, heads.value_size
        store(value, lines, columns_of(index, size), value=activated(2 * heads.key_width + index * size, size))

    if tails:
        # Here the programs share the channels evenly, whatever the heads are.
        share = side_for(pl.cdiv(heads.channels, 2 * heads.key_heads + heads.value_heads))
        pl.when((beyond >= 0) & (head * share < heads.channels))(lambda: keep(part_of(heads.channels, share, head)))
