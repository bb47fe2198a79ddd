import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.engine.execution.heads import TILE, HeadRunner


class Scaling(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.arange(3.0))

    def __call__(self, lines):
        return lines @ self.weight[...]


class Centring(Scaling):
    lines_meet = True

    def __call__(self, lines):
        return super().__call__(lines - lines.mean(axis=0))


def lines_of(count):
    return np.random.default_rng(0).standard_normal((count, 3), np.float32) + 1


@pytest.mark.parametrize("count", [0, 1, TILE, TILE + 1, 255])
def test_a_head_gives_one_result_a_line_however_many_tiles_they_fill(count):
    lines = lines_of(count)

    np.testing.assert_allclose(HeadRunner(Scaling())(lines), lines @ [0, 1, 2], atol=1e-5)


@pytest.mark.parametrize(("most", "small"), [(3, True), (2, False)])
def test_a_head_is_small_by_the_count_of_its_parameters(monkeypatch, most, small):
    monkeypatch.setattr("omnijax.engine.execution.heads.SMALL_HEAD", most)

    assert HeadRunner(Scaling()).is_small == small
    assert HeadRunner(None).is_small


@pytest.mark.parametrize("count", [3, TILE + 1])
def test_a_head_whose_lines_meet_gets_its_whole_group_and_no_padding(count):
    lines = lines_of(count)

    np.testing.assert_allclose(HeadRunner(Centring())(lines), (lines - lines.mean(axis=0)) @ [0, 1, 2], atol=1e-5)
