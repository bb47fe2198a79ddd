"""On a GPU, a program turns one line and rounds it to 8 bits, so the turned line never goes through memory.

It can take the line's RMS norm first.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.eight_bits import GROUP, LARGEST, hadamard, magnitudes, rounded, turned
from pallas_kernels.matrix_product.operands import Scaled
from pallas_kernels.triton_ops import Ref, Span, launch, leading, load, product, split, store

GROUPS_AT_ONCE, WARPS = 16, 4
WHOLE = 1.5 * 2**23
"""Adding this leaves the nearest whole number in a float32's lowest bits."""


class _Norm(NamedTuple):
    eps: float
    offset: float
    dtype: DTypeLike


def round_lines(x: Float[Array, "lines inputs"], *, interpret: bool) -> Scaled:
    return rounded(turned(x)) if x.shape[1] % GROUP else _launch(x, None, None, None, interpret)[1]


def norm_and_round(
    x: Float[Array, "lines inputs"],
    gain: Float[Array, " inputs"],
    *,
    eps: float,
    offset: float,
    dtype: DTypeLike,
    keeps_wide: bool,
    interpret: bool,
) -> tuple[Float[Array, "lines inputs"] | None, Scaled]:
    wide = ShapeDtypeStruct((x.size // GROUP, GROUP), dtype) if keeps_wide else None
    normed, narrow = _launch(x, gain.reshape(-1, GROUP), wide, _Norm(eps, offset, dtype), interpret)
    return normed.reshape(x.shape) if keeps_wide else None, narrow


def _launch(x: Array, gain: Array | None, normed: Any, norm: _Norm | None, interpret: bool) -> tuple[Array, Scaled]:
    groups = x.reshape(-1, GROUP)
    normed, values, scales = launch(
        partial(_round, norm=norm),
        [normed, ShapeDtypeStruct(groups.shape, jnp.int8), ShapeDtypeStruct((len(x),), jnp.float32)],
        name="round_lines",
        grid=(len(x),),
        warps=WARPS,
        stages=1,
        interpret=interpret,
    )(groups, gain, jnp.asarray(hadamard(GROUP), jnp.bfloat16))
    return normed, Scaled(values.reshape(x.shape), scales)


def _round(groups: Ref, gain: Ref, signs: Ref, normed: Ref, values: Ref, scales: Ref, *, norm: _Norm | None) -> None:
    line, count, columns = pl.program_id(0), groups.shape[0] // scales.shape[0], Span(0, GROUP)
    spans = [leading(line * count + done, GROUPS_AT_ONCE, count - done) for done in range(0, count, GROUPS_AT_ONCE)]
    # All loads come first, since one that is written after a product would wait for it.
    parts, turn = [load(groups, span, columns) for span in spans], [load(signs, columns, columns)]
    if norm:
        gains = [load(gain, span._replace(start=span.start - line * count), columns) for span in spans]
        factor = lax.rsqrt(reduce(jnp.add, (part * part for part in parts)).sum() * (1 / (count * GROUP)) + norm.eps)
        parts = [
            (part * factor * (norm.offset + own)).astype(norm.dtype) for part, own in zip(parts, gains, strict=True)
        ]
    if normed is not None:
        for span, part in zip(spans, parts, strict=True):
            store(normed, span, columns, value=part)
    parts = [product(split(part, 3), turn) for part in parts]
    largest = reduce(jnp.maximum, map(magnitudes, parts)).max()
    scale = lax.bitcast_convert_type(largest, jnp.float32) * (1 / LARGEST)
    store(scales, line, value=scale)
    steps = 1 / jnp.where(scale > 0, scale, 1)
    for span, part in zip(spans, parts, strict=True):
        store(values, span, columns, value=lax.bitcast_convert_type(part * steps + WHOLE, jnp.int32))
