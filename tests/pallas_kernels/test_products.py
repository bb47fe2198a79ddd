"""The products and the norm with which exact mode and 8 bits run on a GPU."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.model.layers import GatedMLP
from omnijax.model.matrices import held
from omnijax.model.norms import Normed
from omnijax.model.numerics import Numerics
from pallas_kernels.check.samples import product_operands
from pallas_kernels.matrix_product import gpu
from pallas_kernels.matrix_product.api import matrix_products
from pallas_kernels.matrix_product.eight_bits import scaled_weight
from pallas_kernels.matrix_product.operands import Transposed
from pallas_kernels.matrix_product.tiles import CORES, LEAST_WORK, MosaicProductTiles, adds_faster, mosaic_candidates
from pallas_kernels.rms_norm.api import rms_norm, rms_norm_and_round
from pallas_kernels.rounding import sum_in_order

USUAL, FOR_MOSAIC = [None], "any shape"


def multiply(x, weights, **options):
    return [np.asarray(one, np.float64) for one in jax.jit(partial(matrix_products, **options))(x, weights)]


def gated(product):
    gate, values = np.split(product, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * values


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.costly
def test_products_match_float64_apart_and_gated_at_ragged_sizes(kernels, dtype):
    x, weight = product_operands(67, 200, 148, dtype)
    expected, halves = x.astype(np.float64) @ weight.astype(np.float64), np.split(weight, 2, axis=1)

    apart = multiply(x, halves, kernels=kernels)
    joined, of_halves = (multiply(x, own, gated=True, kernels=kernels)[0] for own in ([Transposed(weight.T)], halves))

    [added] = multiply(x, [weight], onto=np.ones(expected.shape, np.float32), kernels=kernels)

    np.testing.assert_allclose([np.hstack(apart), added - 1], [expected] * 2, atol=1e-5)
    np.testing.assert_allclose([joined, of_halves], [gated(expected)] * 2, atol=1e-5)


@pytest.mark.parametrize("inputs", [96, 2112])
@pytest.mark.costly
def test_products_in_8_bits_are_within_their_steps_and_a_fault_stays_in_its_line(kernels, inputs):
    x, weight = product_operands(67, inputs, 148, "bfloat16")
    x[0], x[1, 70], x[2, -1], x[3] = 0, np.nan, np.inf, x[3] * 2**-30
    expected = x[3:].astype(np.float64) @ weight.astype(np.float64)
    halves = [scaled_weight(jnp.asarray(half)) for half in np.split(weight, 2, axis=1)]

    apart = np.hstack(multiply(x, halves, kernels=kernels))
    [joined] = multiply(x, halves, gated=True, kernels=kernels)

    for actual, wanted, steps in ((apart, expected, 0.02), (joined, gated(expected), 0.04)):
        assert not actual[0].any()
        assert not np.isfinite(actual[1:3]).any()
        assert (np.linalg.norm(actual[3:] - wanted, axis=1) < steps * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.parametrize(
    ("device", "lines", "chosen", "least_work", "on_the_kernel"),
    [
        ("NVIDIA H200", 320, "auto", 0, ["gated", "added"]),
        ("NVIDIA H200", 64, "auto", 0, ["gated", "added"]),
        ("NVIDIA H200", 2048, "auto", 0, ["gated"]),
        ("NVIDIA H200", 320, "auto", LEAST_WORK, []),
        ("NVIDIA H200", 320, "triton", 0, []),
        ("NVIDIA A100", 320, "auto", 0, []),
    ],
)
def test_transposed_weights_go_to_the_kernel_only_where_mosaic_is_faster_and_give_the_same(
    monkeypatch, device, lines, chosen, least_work, on_the_kernel
):
    def noted(*operands, gated, **options):
        taken.append("gated" if gated else "added")
        return matrix_products(*operands, gated=gated, **options | {"kernels": "xla"})

    monkeypatch.setattr("pallas_kernels.tiles.MOSAIC_JAX", (0,))
    monkeypatch.setattr("pallas_kernels.tiles.target_device", lambda: device)
    monkeypatch.setattr("pallas_kernels.matrix_product.api.LEAST_WORK", least_work)
    monkeypatch.setattr("omnijax.model.numerics.matrix_products", noted)
    (x, up), (_, down), taken = *(product_operands(lines, *shape, "bfloat16") for shape in ((64, 256), (128, 64))), []
    mlp = nnx.eval_shape(lambda: GatedMLP(64, 128, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    mlp.join(Transposed(jnp.asarray(up.T)))
    mlp.down_proj.weight = held(Transposed(jnp.asarray(down.T)))
    numerics = Numerics("bfloat16", kernels=chosen)

    actual = mlp.down_proj.added_to(jnp.ones(x.shape), mlp.inner(Normed(jnp.asarray(x)), numerics), numerics)

    assert taken == on_the_kernel
    expected = gated(x.astype(np.float64) @ up.astype(np.float64)) @ down.astype(np.float64)
    np.testing.assert_allclose(actual - 1, expected, atol=0.002)


@pytest.mark.parametrize(
    ("outputs", "packs"), [(2560, [*range(64, 2048, 64)]), (5120, [*range(192, 2048, 64), *range(2176, 3072, 128)])]
)
def test_a_wide_model_adds_on_mosaic_in_longer_packs_than_a_narrow_one(outputs, packs):
    sizes = [*range(64, 2048, 64), *range(2048, 4097, 128)]

    assert [lines for lines in sizes if adds_faster(lines, outputs)] == packs


@pytest.mark.parametrize("lines", [64, 192, 448, 1408])
@pytest.mark.parametrize(("outputs", "is_gated"), [(2560, False), (9216, True), (12352, False)])
def test_mosaic_s_tiles_keep_most_cores_at_work_on_a_large_product(lines, outputs, is_gated):
    threads, columns = mosaic_candidates(lines, outputs, gated=is_gated)[0]

    tiles = math.ceil(lines / (64 * threads)) * math.ceil(outputs * (1 + is_gated) / columns)

    assert tiles / (math.ceil(tiles / CORES["hopper"]) * CORES["hopper"]) > (0.85 if lines > 64 else 0.6)


@pytest.mark.parametrize("shape", [(5, 2560), (3, 6, 40)])
def test_the_norm_matches_float64(kernels, shape):
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[-1], np.float32)

    actual = rms_norm(x, gain, eps=0.1, offset=1.0, kernels=kernels)

    expected = x * (1 + gain) / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("width", "keeps_wide"), [(64, True), (2560, False)])
@pytest.mark.costly
def test_a_norm_that_also_rounds_gives_the_same_product_and_slope_as_the_two_apart(kernels, width, keeps_wide):
    x, weight = product_operands(5, width, 24, "float32")
    gain, weights = weight[:, 0] + 1, [scaled_weight(jnp.asarray(weight))]

    def normed(x):
        return rms_norm(x, gain, eps=0.1, dtype="bfloat16", kernels="xla")

    def together(x):
        options = {"eps": 0.1, "offset": 1.0, "dtype": "bfloat16", "keeps_wide": keeps_wide}
        wide, narrow = rms_norm_and_round(x, gain - 1, kernels=kernels, **options)
        assert (wide is not None) == keeps_wide
        return matrix_products(wide if keeps_wide else normed(x), weights, None, narrow, kernels=kernels)[0]

    def apart(x):
        return matrix_products(normed(x), weights, kernels="xla")[0]

    np.testing.assert_allclose(jax.jit(together)(x), jax.jit(apart)(x), atol=0.002)
    slopes = [jax.jit(jax.grad(lambda x, way=way: way(x).sum()))(x) for way in (together, apart)]
    np.testing.assert_allclose(*slopes, atol=1e-6)


@pytest.mark.parametrize("count", [1, 16, 17, 2560])
def test_an_ordered_sum_is_right_and_the_same_beside_any_other_lines(count):
    terms = np.random.default_rng(0).standard_normal((40, count), np.float32)

    many, few = (jax.jit(sum_in_order)(part) for part in (terms, terms[7:9]))

    np.testing.assert_allclose(many, terms.sum(1, np.float64), atol=1e-4)
    np.testing.assert_array_equal(many[7:9], few)


@pytest.mark.parametrize(
    ("narrow", "tiles", "way", "lines", "steps", "outputs"),
    [
        (True, (2, 160), "onto", 192, 5, 320),
        (True, (2, 256), "gated apart", 192, 5, 512),
        (True, (1, 48), "plain", 67, 5, 112),
        (True, (1, 48), "onto", 67, 8, 112),
        (False, (3, 144), "gated", 256, 5, 320),
        (False, (1, 112), "onto", 128, 5, 256),
        (False, (1, 80), "onto", 128, 8, 256),
        (False, (1, 64), "gated", 64, 8, 320),
        (False, (2, 96), "plain", 128, 5, 224),
    ],
)
def test_several_rounds_of_mosaic_s_tiles_that_overhang_give_what_xla_does(
    kernels, usual, monkeypatch, narrow, tiles, way, lines, steps, outputs
):
    """Thin tiles take two steps at a time, if there is an even number."""
    if usual is None:
        pytest.skip("these are Mosaic's tiles")
    monkeypatch.setitem(CORES, "hopper", 2)
    monkeypatch.setattr("pallas_kernels.matrix_product.mosaic.MOST_STAGES", 3)
    x, weight = product_operands(lines, steps * (128 if narrow else 64), outputs, "bfloat16")
    parts = map(jnp.asarray, np.split(weight, 1 + (way == "gated apart"), axis=1))
    weights = [scaled_weight(part) if narrow else Transposed(part.T) for part in parts]
    onto = np.random.default_rng(1).standard_normal((lines, outputs), np.float32) if way == "onto" else None
    options = {"dtype": "float32" if way == "onto" else "bfloat16", "gated": "gated" in way}
    tiles = MosaicProductTiles(*tiles)

    [actual] = gpu.matrix_products(x, weights, onto, tiles=tiles, interpret=kernels == "interpret", **options)

    [expected] = matrix_products(x, weights, onto, kernels="xla", **options | {"dtype": "float32"})
    np.testing.assert_allclose(actual.astype(np.float32), expected, atol=0.004, rtol=2**-8)
