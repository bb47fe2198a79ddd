"""On a GPU, a program takes one tile of the result through all the inputs, from first to last.

No sum is ever split between programs, so a tile's sides only decide which results are computed side by side. That the
tensor cores then give the same bits for every tile is what the start-up check tries.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.operands import Scaled, Transposed, outputs_of
from pallas_kernels.matrix_product.tiles import ProductTiles
from pallas_kernels.triton_ops import Ref, Span, launch, load, part_of, product, silu, split, store


def multiply(
    x: Float[Array, "lines inputs"] | Scaled,
    weights: list[Any],
    onto: Float[Array, "lines outputs"] | None,
    *,
    dtype: DTypeLike,
    gated: bool,
    tiles: ProductTiles,
    interpret: bool,
) -> Float[Array, "lines outputs"]:
    lines, outputs = len(x.values if isinstance(x, Scaled) else x), sum(map(outputs_of, weights))
    return launch(
        partial(_multiply, tiles=tiles, gated=gated),
        ShapeDtypeStruct((lines, outputs // (1 + gated)), dtype),
        name="matrix_product",
        # Lines vary fastest, so that the programs which read the same weights run at the same time.
        grid=(pl.cdiv(lines, tiles.lines), pl.cdiv(outputs, tiles.columns)),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(x, weights, onto)


def _multiply(x: Ref, weights: list[Ref], onto: Ref, result: Ref, *, tiles: ProductTiles, gated: bool) -> None:
    narrow, outputs = isinstance(x, Scaled), result.shape[1]
    inputs = (x.values if narrow else x).shape[1]
    lines = part_of(result.shape[0], tiles.lines, pl.program_id(0))
    columns = part_of(outputs, tiles.columns // (1 + gated), pl.program_id(1))
    parts = [
        (weight, columns._replace(start=first + columns.start))
        for weight in weights
        for first in range(0, outputs_of(weight), outputs)
    ]

    def step(index: Array, sums: list[Array]) -> list[Array]:
        along, pairs = part_of(inputs, tiles.depth, index), zip(parts, sums, strict=True)
        if narrow:
            multiply = partial(lax.dot_general, load(x.values, lines, along), preferred_element_type=jnp.int32)
            return [
                total + multiply(load(ref.values, own, along), (((1,), (1,)), ((), ()))) for (ref, own), total in pairs
            ]
        left = split(load(x, lines, along), 3, x.dtype)

        def add(total: Array, weight: Ref, own: Span) -> Array:
            transposed = isinstance(weight, Transposed)
            right = load(weight.values, own, along) if transposed else load(weight, along, own)
            return product(left, split(right.astype(x.dtype), 3, x.dtype), contract=(1, int(transposed)), onto=total)

        return [add(total, *part) for part, total in pairs]

    zeros = [jnp.zeros((lines.size, columns.size), jnp.int32 if narrow else jnp.float32)] * len(parts)
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(inputs, tiles.depth)), step, zeros)
    if narrow:
        scales = load(x.scales, lines)[:, None]
        sums = [total * scales * load(ref.scales, own)[None, :] for (ref, own), total in zip(parts, sums, strict=True)]
    value = silu(sums[0]) * sums[1] if gated else sums[0]
    store(result, lines, columns, value=value if onto is None else load(onto, lines, columns) + value)
