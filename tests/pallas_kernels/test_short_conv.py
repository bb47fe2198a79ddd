from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.short_conv.api import short_conv
from pallas_kernels.short_conv.operands import NO_LINE, Heads, Past, Tails
from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node, many_forests, random_forest

TOKENS, REACH, FIRST_STORED = 203, 3, 5
TOLERANCE = {"float32": 1e-5, "float16": 0.002}
ODD, REAL = Heads(2, 24, 3, 40), Heads(1, 128, 2, 128)

convolve = jax.jit(short_conv, static_argnames=["heads", "dtype", "exact", "kernels"])


class Case:
    """Every other root continues stored lines. Padding, spare columns and all other stored lines are NaN."""

    def __init__(self, forest, heads=ODD, dtype="float32", *, stored_lines=48, given="float32"):
        rng, self.forest, self.heads, self.dtype = np.random.default_rng(0), forest, heads, dtype
        x = forest.with_nan_padding(rng.standard_normal((forest.tokens, heads.channels + 8), np.float32))
        x[:, heads.channels :] = np.nan
        stored = np.full((stored_lines, heads.channels), np.nan, np.float32)
        history, self.before = np.full((forest.tokens, REACH), NO_LINE, np.int32), {}
        for index, root in enumerate(forest.roots()[::2] if stored_lines else []):
            lines = index * REACH + np.arange(REACH)
            stored[FIRST_STORED + lines] = rng.standard_normal((REACH, heads.channels))
            history[root], self.before[root] = NO_LINE - 1 - lines, stored[FIRST_STORED + lines]
        for token in np.flatnonzero(forest.parent >= 0):
            history[token] = [*history[forest.parent[token], 1:], forest.parent[token]]
        taps = rng.standard_normal((REACH + 1, heads.channels), np.float32) / 2
        self.inputs = x.astype(jnp.dtype(given)), Past(history, stored, np.array([FIRST_STORED], np.int32)), taps

    def expected(self, x, taps):
        forest, x = self.forest, x[:, : self.heads.channels]
        return oracle.short_conv(x, taps, self.heads, parent=forest.parent, real=forest.real, before=self.before)

    def check(self, kernels, run=convolve):
        results = run(*self.inputs, heads=self.heads, dtype=self.dtype, kernels=kernels)
        for actual, expected in zip(results[:3], self.expected(*self.inputs[::2]), strict=True):
            assert actual.dtype == self.dtype
            real = self.forest.real
            actual = np.asarray(actual, np.float64)[real]
            np.testing.assert_allclose(actual, expected[real], atol=TOLERANCE[self.dtype], equal_nan=False)


@pytest.mark.parametrize(
    ("heads", "given", "dtype"),
    [
        (ODD, "float32", "float32"),
        pytest.param(REAL, "float32", "float16", marks=pytest.mark.costly),
        pytest.param(REAL, "bfloat16", "float16", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.costly
def test_every_token_follows_its_own_ancestors(kernels, heads, given, dtype):
    for forest in many_forests(TOKENS):
        Case(forest, heads, dtype, given=given).check(kernels)


def test_a_short_pack_needs_no_stored_lines(kernels):
    Case(Forest([Node(1), Node(1, 0)], 2), stored_lines=0).check(kernels)


@pytest.mark.parametrize("kept", [1, 7])
def test_tails_are_copied_from_the_pack_the_store_or_nothing_and_no_other_line_changes(kernels, kept):
    case = Case(Forest([Node(2), Node(9, 0)], 12))
    (x, past, _), channels = case.inputs, ODD.channels
    sources = np.array([10, NO_LINE - 2, NO_LINE, 11, 0, 11, NO_LINE - 1], np.int32)[:kept]
    targets = np.array([42, 20, 21, NO_LINE, 9, NO_LINE, 3], np.int32)[:kept]
    lines = x[10, :channels], past.stored[FIRST_STORED + 1], 0, None, x[0, :channels], None, past.stored[FIRST_STORED]
    expected = past.stored.copy()
    for target, line in zip(targets, lines, strict=False):
        if target != NO_LINE:
            expected[FIRST_STORED + target] = line

    def run(*inputs, **options):
        *results, stored = convolve(*inputs, Tails(sources, targets), **options)
        np.testing.assert_array_equal(stored, expected)
        return results

    case.check(kernels, run)


def test_gradients_match_the_oracle(kernels):
    case = Case(Forest([Node(2), Node(9, 0), Node(1, 0), Node(4)], 16))
    (x, past, taps), rng = case.inputs, np.random.default_rng(1)
    weights = [rng.standard_normal(part.shape, np.float32) for part in case.expected(x, taps)]

    def weigh(parts):
        return sum((part * weight).sum() for part, weight in zip(parts, weights, strict=True))

    def loss(x, taps):
        return weigh(short_conv(x, past, taps, heads=ODD, dtype="float32", kernels=kernels)[:3])

    for index, gradient in enumerate(jax.jit(jax.grad(loss, (0, 1)))(x, taps)):
        direction = rng.standard_normal(gradient.shape)
        expected = oracle.slope(lambda *inputs: weigh(case.expected(*inputs)), (x, taps), index, direction)
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_operands_that_do_not_fit_together_are_refused_by_name():
    x, past, taps = Case(random_forest(0, TOKENS)).inputs
    run = partial(short_conv, heads=ODD, dtype="float32")

    with pytest.raises(ValueError, match="the heads need 216"):
        run(x[:, :200], past, taps)
    with pytest.raises(ValueError, match="history"):
        run(x, past, taps[1:])
