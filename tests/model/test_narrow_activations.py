"""A GPU passes 16-bit values between products. A CPU's engine never does, so the modules are called here directly."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.engine.execution import pictures
from omnijax.engine.execution.half_copies import LEAST_FREE_BYTES, HalfCopies
from omnijax.engine.execution.pictures import PictureEncoder
from omnijax.model.layers import GatedMLP
from omnijax.model.numerics import Numerics
from omnijax.model.vision import VisionTower
from tests.engine.models import VISION, adapted, picture, randomised


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float32) - expected) / np.linalg.norm(expected)


def test_a_lora_multiplies_in_bfloat16_and_keeps_its_result_and_its_gradient():
    mlp = adapted(randomised(lambda: GatedMLP(32, 48, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), seed=0), seed=1)
    x = np.random.default_rng(2).standard_normal((20, 32), np.float32)

    def run(mlp, dtype):
        result, pull_back = jax.vjp(lambda mlp: mlp(x, Numerics(dtype, for_gradients=True)), mlp)
        (slopes,) = pull_back(jnp.cos(x))
        return [result, *jax.tree.leaves([slopes.gate_proj.lora, slopes.down_proj.lora])]

    narrow, wide = (jax.jit(run, static_argnums=1).trace(mlp, dtype) for dtype in ("bfloat16", "float32"))

    products = [line for line in narrow.lower().as_text().splitlines() if "dot_general" in line]
    assert products
    assert not [line for line in products if "f32" in line.rpartition(" : ")[2].partition("->")[0]]
    for actual, expected in zip(narrow.lower().compile()(mlp), wide.lower().compile()(mlp), strict=True):
        assert actual.dtype == np.float32
        assert error(actual, expected) < 0.016


@pytest.mark.costly
def test_the_tower_in_float16_stays_near_float32():
    tower, shown = randomised(lambda: VisionTower(VISION, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), 0), picture((3, 4), 0)

    narrow, wide = (
        PictureEncoder(tower, Numerics(dtype), one_program=True, budget=64)(shown)[: shown.token_count]
        for dtype in ("bfloat16", "float32")
    )

    assert 0 < error(narrow, wide) < 0.002


def test_towers_on_one_base_share_their_float16_copies_until_the_last_is_gone():
    matrix, first, second = jnp.full((2, 2), 1.5, jnp.bfloat16), HalfCopies(), HalfCopies()

    copy = first.of(matrix)

    assert second.of(matrix) is copy
    assert (copy.dtype, copy[0, 0]) == (np.float16, 1.5)
    del first, second
    assert HalfCopies().of(matrix) is not copy


@pytest.mark.parametrize(("free", "dtype"), [(LEAST_FREE_BYTES, "float16"), (LEAST_FREE_BYTES - 1, "bfloat16")])
def test_a_gpu_that_is_nearly_full_keeps_no_copy_of_the_tower(monkeypatch, free, dtype):
    tower = randomised(lambda: VisionTower(VISION, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), 0)
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": free + 5, "bytes_in_use": 5})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])

    encoder = PictureEncoder(tower, Numerics("bfloat16"), one_program=True, budget=64)

    assert {leaf.dtype.name for leaf in jax.tree.leaves(encoder._parts) if leaf.ndim == 2} == {dtype}


@pytest.mark.costly
def test_the_tower_s_float16_copies_change_no_bit(monkeypatch):
    tower, shown = randomised(lambda: VisionTower(VISION, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), 0), picture((3, 4), 0)
    copied = PictureEncoder(tower, Numerics("bfloat16"), one_program=True, budget=64)
    monkeypatch.setattr(pictures, "has_room_for_copies", lambda: False)
    plain = PictureEncoder(tower, Numerics("bfloat16"), one_program=True, budget=64)

    assert (
        sum(leaf.ndim == 1 and leaf.dtype == np.float16 for leaf in jax.tree.leaves(copied._parts)) == 2 * VISION.depth
    )
    np.testing.assert_array_equal(copied(shown), plain(shown))
