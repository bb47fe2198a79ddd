"""On a GPU, a program turns one line and rounds it to 8 bits, so the turned line never goes through memory."""

from functools import reduce

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.eight_bits import GROUP, LARGEST, Scaled, hadamard, magnitudes, rounded, turned
from pallas_kernels.triton_ops import Ref, Span, launch, leading, load, product, split, store

GROUPS_AT_ONCE = 32
WHOLE = 1.5 * 2**23
"""Adding this leaves the nearest whole number in a float32's lowest bits."""


def round_lines(x: Float[Array, "lines inputs"], *, interpret: bool) -> Scaled:
    if x.shape[1] % GROUP:
        return rounded(turned(x))
    groups = x.reshape(-1, GROUP)
    values, scales = launch(
        _round,
        [ShapeDtypeStruct(groups.shape, jnp.int8), ShapeDtypeStruct((len(x),), jnp.float32)],
        name="round_lines",
        grid=(len(x),),
        warps=4,
        stages=1,
        interpret=interpret,
    )(groups, jnp.asarray(hadamard(GROUP), jnp.bfloat16))
    return Scaled(values.reshape(x.shape), scales)


def _round(groups: Ref, signs: Ref, values: Ref, scales: Ref) -> None:
    line, count, columns = pl.program_id(0), groups.shape[0] // scales.shape[0], Span(0, GROUP)
    spans = [leading(line * count + done, GROUPS_AT_ONCE, count - done) for done in range(0, count, GROUPS_AT_ONCE)]
    turn = [load(signs, columns, columns)]
    parts = [product(split(load(groups, span, columns), 3), turn) for span in spans]
    largest = reduce(jnp.maximum, map(magnitudes, parts)).max()
    scale = lax.bitcast_convert_type(largest, jnp.float32) * (1 / LARGEST)
    store(scales, line, value=scale)
    steps = 1 / jnp.where(scale > 0, scale, 1)
    for span, part in zip(spans, parts, strict=True):
        store(values, span, columns, value=lax.bitcast_convert_type(part * steps + WHOLE, jnp.int32))
