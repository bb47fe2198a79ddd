from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.check.samples import rotary_operands
from pallas_kernels.rotary_heads.api import rotary_heads
from pallas_kernels.rotary_heads.operands import Heads

TOLERANCE = {"float32": 1e-5, "float16": 0.002, "bfloat16": 0.016}
GATED = Heads(2, 1, 256, 512)


def expected(projected, cos_sin, gains, heads):
    """A rotation is a product of complex numbers."""
    parts = np.split(np.asarray(projected, np.float64), np.cumsum(heads.widths)[:2], axis=1)
    counts, pairs = (heads.heads, heads.kv_heads, heads.kv_heads), cos_sin.shape[2]
    parts = [
        part.reshape(len(part), count, -1)[..., : heads.size].copy() for part, count in zip(parts, counts, strict=True)
    ]
    for index, part in enumerate(parts[:2]):
        if gains is not None:
            part *= gains[index] / np.sqrt((part**2).mean(2, keepdims=True) + 0.1)
        turned = (part[..., :pairs] + 1j * part[..., pairs : 2 * pairs]) * (cos_sin[:, :1] + 1j * cos_sin[:, 1:])
        part[..., :pairs], part[..., pairs : 2 * pairs] = turned.real, turned.imag
    return parts


@pytest.mark.parametrize(
    ("heads", "rotated", "dtype", "normed", "joined"),
    [
        (GATED, 64, "bfloat16", True, True),
        (Heads(3, 3, 72, 72), 72, "float16", False, True),
        (Heads(2, 2, 24, 48), 12, "float32", True, False),
    ],
)
@pytest.mark.costly
def test_heads_match_the_oracle_and_only_the_kept_lines_change(kernels, heads, rotated, dtype, normed, joined):
    [whole], cos_sin, gains, pools = rotary_operands(67, heads, rotated, dtype)
    whole[-2], gains = np.nan, gains if normed else None
    projected = [whole] if joined else np.split(whole, np.cumsum(heads.widths)[:2], axis=1)

    *results, written = jax.jit(partial(rotary_heads, heads=heads, dtype=dtype, eps=0.1, kernels=kernels))(
        projected, cos_sin, gains, pools
    )

    for actual, wanted in zip(results, expected(whole, cos_sin, gains, heads), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, atol=TOLERANCE[dtype])
    kept = pools.places >= 0
    for before, after, lines in zip(pools[:2], written[:2], results[1:], strict=True):
        wanted = np.array(before).reshape(-1, *lines.shape[1:])
        wanted[pools.places[kept]] = np.asarray(lines)[kept]
        assert (np.asarray(after).reshape(wanted.shape) == wanted).all()


def test_a_projection_of_another_width_is_refused_by_name():
    [whole], cos_sin, *_ = rotary_operands(4, GATED, 64, "float32")

    with pytest.raises(ValueError, match="projected"):
        rotary_heads([whole[:, 1:]], cos_sin, heads=GATED, dtype="float32")
