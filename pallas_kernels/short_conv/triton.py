"""On a GPU, a program takes a few heads' block of tokens from their projection to finished operands."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.short_conv.operands import NO_LINE, UNIT_EPS, Heads, Past, Tails
from pallas_kernels.tiles import CONV_TILES
from pallas_kernels.triton_ops import Ref, Span, launch, leading, load, side_for, silu, store

HEADS_A_WARP = 2
"""With heads of 128, a thread then loads 16 bytes at a time."""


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
    whole = all(size == side_for(size) for size in (heads.key_size, heads.value_size))
    group = math.gcd(HEADS_A_WARP * CONV_TILES.warps, heads.key_heads, heads.value_heads) if whole else 1
    pools = [past.stored] if len(past.stored) else []
    tails = tails if pools and tails and len(tails.sources) else None
    written = [ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools if tails]
    written, results = launch(
        partial(_program, heads=heads, block=block, group=group),
        (written, [ShapeDtypeStruct((tokens, count * size), dtype) for count, size in shapes]),
        name="short_conv",
        grid=(
            (2 * heads.key_heads + heads.value_heads) // group,
            pl.cdiv(tokens, block) + pl.cdiv(len(tails.sources) if tails else 0, block),
        ),
        warps=CONV_TILES.warps,
        stages=1,
        interpret=interpret,
        aliases={0: 0} if tails else {},
    )(pools, x, past.history, past.first_stored, taps, tails)
    stored = written[0] if tails else jnp.asarray(past.stored)
    return *(result.reshape(tokens, *shape) for result, shape in zip(results, shapes, strict=True)), stored


def _program(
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
    group: int,
) -> None:
    stored: Ref = next(iter(written or pools), None)
    first_head, start = pl.program_id(0) * group, pl.program_id(1) * block
    beyond = start - pl.cdiv(history.shape[0], block) * block

    def earlier(place: Array, columns: Span) -> Array:
        """Load the line that an entry of the history names."""
        line = load(x, jnp.maximum(place, 0), columns._replace(valid=columns.valid_where(place >= 0))).astype(
            jnp.float32
        )
        if stored is None:
            return line
        at = jnp.where(place < NO_LINE, load(first_stored, 0) + (NO_LINE - 1) - place, 0)
        return line + load(stored, at, columns._replace(valid=columns.valid_where(place < NO_LINE)))

    def keep(columns: Span, index: Array, _: None) -> None:
        source, target = load(tails.sources, index), load(tails.targets, index)
        wanted = columns._replace(valid=columns.valid_where(target != NO_LINE))
        store(stored, load(first_stored, 0) + jnp.maximum(target, 0), wanted, value=earlier(source, columns))

    def run(first_channel: Array, size: int, finish: Callable[[Span, Array, Array], None]) -> None:
        columns = leading(first_channel, group * side_for(size), group * size)
        pl.when(beyond < 0)(
            lambda: _convolve(x, history, taps, start, block, columns, earlier, partial(finish, columns))
        )
        if tails:
            end = jnp.where(beyond < 0, beyond, jnp.minimum(beyond + block, tails.sources.shape[0]))
            lax.fori_loop(beyond, end, partial(keep, columns), None)

    def finish_keys(columns: Span, token: Array, line: Array) -> None:
        by_heads, is_query = line.reshape(group, -1), first_head < heads.key_heads
        scales = lax.rsqrt((by_heads * by_heads).sum(1) + UNIT_EPS) * jnp.where(
            is_query, jnp.float32(heads.key_size**-0.5), jnp.float32(1)
        )
        unit, start = (
            (by_heads * scales[:, None]).reshape(-1),
            lax.rem(first_head, jnp.int32(heads.key_heads)) * heads.key_size,
        )
        for result, wanted in ((results[0], is_query), (results[1], ~is_query)):
            store(result, token, Span(start, columns.size, columns.valid_where(wanted)), value=unit)

    def finish_values(columns: Span, token: Array, line: Array) -> None:
        store(results[2], token, columns._replace(start=value_head * heads.value_size), value=line)

    value_head = first_head - 2 * heads.key_heads
    pl.when(value_head < 0)(lambda: run(first_head * heads.key_size, heads.key_size, finish_keys))
    pl.when(value_head >= 0)(
        lambda: run(2 * heads.key_width + value_head * heads.value_size, heads.value_size, finish_values)
    )


def _convolve(
    x: Ref,
    history: Ref,
    taps: Ref,
    start: Array,
    block: int,
    columns: Span,
    earlier: Callable[[Array, Span], Array],
    finish: Callable[[Array, Array], None],
) -> None:
    """In most blocks each token follows the one before it, so every line is loaded once and stays in the registers."""
    (tokens, reach), weights = history.shape, [load(taps, back, columns) for back in range(taps.shape[0])]

    def convolve(token: Array, lines: list[Array]) -> None:
        # A sum from zero leaves the compiler no choice of which product to round, so both ways give the same bits.
        finish(token, silu(sum(map(jnp.multiply, lines, weights), start=jnp.zeros_like(weights[0]))))

    def past_of(token: Array) -> list[Array]:
        return [earlier(load(history, token, back), columns) for back in range(reach)]

    def in_a_row() -> None:
        lines = [*past_of(start), *(load(x, start + index, columns).astype(jnp.float32) for index in range(block))]
        for index in range(block):
            convolve(start + index, lines[index : index + reach + 1])

    def one_by_one() -> None:
        def step(token: Array, _: None) -> None:
            convolve(token, [*past_of(token), load(x, token, columns).astype(jnp.float32)])

        lax.fori_loop(start, jnp.minimum(start + block, tokens), step, None)

    offsets = lax.iota(jnp.int32, block)
    followed = Span(start, block, (offsets < block - 1) & (start + offsets < tokens - 1))
    after = followed._replace(start=start + 1)
    expected = [*(load(history, followed, back) for back in range(1, reach)), start + offsets][:reach]
    breaks = sum(
        (
            followed.valid_where(load(history, after, back) != own).astype(jnp.int32).sum()
            for back, own in enumerate(expected)
        ),
        start=jnp.int32(0),
    )
    lax.cond((breaks == 0) & (start + block <= tokens), in_a_row, one_by_one)
