"""On a GPU, a program takes one head's block of tokens from their projection to finished operands."""

from collections.abc import Iterable
from functools import partial, reduce

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.short_conv.operands import NO_LINE, UNIT_EPS, Heads, Past, Tails
from pallas_kernels.tiles import CONV_TILES
from pallas_kernels.triton_ops import (
    Ref,
    Span,
    gather,
    launch,
    leading,
    load,
    multiply_add,
    part_of,
    quick_silu,
    scatter,
    side_for,
    store,
)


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
        partial(_convolve, heads=heads, block=block, interpret=interpret),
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
    interpret: bool,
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
        """The kernel's time goes to instructions rather than to memory, so each step here is the cheapest one."""
        columns = leading(first, side_for(size), size)
        earlier, own = [load(history, lines, back) for back in range(reach)], load(x, lines, columns)
        # Loaded as whole tiles, the taps arrive in the threads that use them.
        weights = [gather(taps, jnp.full(block, back, jnp.int32), None, columns) for back in range(reach + 1)]

        def weigh(past: Iterable[Array]) -> Array:
            total = own.astype(jnp.float32) * weights[-1]
            for line, weight in zip(past, weights[:-1], strict=True):
                total = multiply_add(line.astype(jnp.float32), weight, total, interpret=interpret)
            return total

        def from_anywhere(place: Array) -> Array:
            line = gather(x, place, place >= 0, columns).astype(jnp.float32)
            return line if stored is None else line + from_store(place, columns)

        # Only the first few tokens of a row, or after a stored prefix, reach outside the pack.
        total = lax.cond(
            reduce(jnp.minimum, earlier, jnp.zeros(block, jnp.int32)).min() < 0,
            lambda: weigh(map(from_anywhere, earlier)),
            lambda: weigh(gather(x, place, None, columns) for place in earlier),
        )
        return quick_silu(total, interpret=interpret)

    def columns_of(index: Array, size: int) -> Span:
        return leading(index * size, side_for(size), size)

    @pl.when((beyond < 0) & (head < 2 * heads.key_heads))
    def _() -> None:
        mixed, size = activated(head * heads.key_size, heads.key_size), heads.key_size
        is_query = head < heads.key_heads
        length = lax.select(is_query, jnp.float32(size**-0.5), jnp.float32(1))
        unit = mixed * (lax.rsqrt((mixed * mixed).sum(1) + UNIT_EPS) * length)[:, None]
        pl.when(is_query)(lambda: store(query, lines, columns_of(head, size), value=unit))
        pl.when(~is_query)(lambda: store(key, lines, columns_of(head - heads.key_heads, size), value=unit))

    @pl.when((beyond < 0) & (head >= 2 * heads.key_heads))
    def _() -> None:
        index, size = head - 2 * heads.key_heads, heads.value_size
        store(value, lines, columns_of(index, size), value=activated(2 * heads.key_width + index * size, size))

    if tails:
        # Here the programs share the channels evenly, whatever the heads are.
        share = side_for(pl.cdiv(heads.channels, 2 * heads.key_heads + heads.value_heads))
        pl.when((beyond >= 0) & (head * share < heads.channels))(lambda: keep(part_of(heads.channels, share, head)))
