"""On a GPU, a program takes one head's block of tokens from their projection to attention's operands and the pools."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.rotary_heads.operands import Heads, Pools, Rotated
from pallas_kernels.tiles import ROTARY_TILES
from pallas_kernels.triton_ops import Ref, Span, as_matrix, launch, leading, load, part_of, scatter, side_for, store


def rotary_heads(
    projected: list[Float[Array, "tokens _"]],
    cos_sin: Float[Array, "tokens 2 pairs"],
    gains: Float[Array, "2 size"] | None,
    pools: Pools | None,
    *,
    heads: Heads,
    dtype: str,
    eps: float,
    interpret: bool,
) -> Rotated:
    tokens, counts = len(cos_sin), heads.counts
    kept = [pool.reshape(-1, heads.widths[1]) for pool in pools[:2]] if pools else []
    results = [ShapeDtypeStruct((tokens, count * heads.size), dtype) for count in counts]
    kept, results = launch(
        partial(_program, heads=heads, eps=eps, block=ROTARY_TILES.tokens),
        ([ShapeDtypeStruct(pool.shape, pool.dtype) for pool in kept], results),
        name="rotary_heads",
        grid=(sum(counts), pl.cdiv(tokens, ROTARY_TILES.tokens)),
        warps=ROTARY_TILES.warps,
        stages=1,
        interpret=interpret,
        aliases={index: index for index in range(len(kept))},
    )(kept, projected, as_matrix(cos_sin), gains, pools and pools.places)
    query, key, value = (result.reshape(tokens, -1, heads.size) for result in results)
    shape = pools and pools.keys.shape
    return query, key, value, pools and Pools(kept[0].reshape(shape), kept[1].reshape(shape), pools.places)


def _program(
    _aliased_pools: list[Ref],
    projected: list[Ref],
    cos_sin: Ref,
    gains: Ref,
    places: Ref,
    pools: list[Ref],
    results: list[Ref],
    *,
    heads: Heads,
    eps: float,
    block: int,
) -> None:
    size, pairs, lines = heads.size, cos_sin.shape[1] // 2, part_of(cos_sin.shape[0], block, pl.program_id(1))
    # The start is a traced zero, since newer Pallas refuses a fixed slice that overhangs, even under a mask.
    zero = pl.program_id(0) * 0
    whole, (low, high) = (
        leading(zero, side_for(size), size),
        (leading(zero + at, side_for(pairs), pairs) for at in (0, pairs)),
    )

    def rotated(kind: int, read: Callable[[Span], Array]) -> list[tuple[Span, Array]]:
        spans = [low, high]
        if 2 * pairs < size:
            spans.append(whole._replace(valid=whole.valid_where(lax.iota(jnp.int32, whole.size) >= 2 * pairs)))
        parts = [read(span).astype(jnp.float32) for span in spans]
        if gains is not None:
            scale = lax.rsqrt(sum((part * part).sum(1) for part in parts) * (1 / size) + eps)[:, None]
            parts = [part * scale * load(gains, kind, span)[None, :] for part, span in zip(parts, spans, strict=True)]
        cos, sin = load(cos_sin, lines, low), load(cos_sin, lines, high)
        turned = parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, *parts[2:]
        return list(zip(spans, turned, strict=True))

    def finish(kind: int, head: Array) -> None:
        source, first = (projected[kind], 0) if len(projected) > 1 else (projected[0], sum(heads.widths[:kind]))
        first += head * (size if kind else heads.query_stride)

        def read(span: Span) -> Array:
            return load(source, lines, span._replace(start=first + span.start))

        for span, part in rotated(kind, read) if kind < 2 else [(whole, read(whole))]:
            columns, value = span._replace(start=head * size + span.start), part.astype(results[kind].dtype)
            store(results[kind], lines, columns, value=value)
            if kind and pools:
                rows = load(places, lines)
                scatter(pools[kind - 1], rows, lines.valid_where(rows >= 0), columns, value)

    for kind, (end, count) in enumerate(zip(accumulate(heads.counts), heads.counts, strict=True)):
        head = pl.program_id(0) - (end - count)
        pl.when((head >= 0) & (head < count))(partial(finish, kind, head))
