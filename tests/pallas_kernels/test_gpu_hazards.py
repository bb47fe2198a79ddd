"""Faults that interpret mode forgives and a GPU would not, each made visible."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import jaxprs_in_params

from pallas_kernels import triton_ops
from pallas_kernels.attention import triton as attention_kernel
from pallas_kernels.attention.gpu import attention
from pallas_kernels.attention.visits import OWN_MASKED, OWN_WHOLE, plan_visits
from pallas_kernels.choice import pull_back
from pallas_kernels.delta_rule import triton_scan as scan_kernel
from pallas_kernels.delta_rule import triton_scan_back, triton_slopes, xla
from pallas_kernels.delta_rule import triton_solve as solve_kernel
from pallas_kernels.delta_rule.derivative import slopes
from pallas_kernels.delta_rule.gpu import delta_rule
from tests.pallas_kernels.forests import Forest, Node, many_forests, random_forest
from tests.pallas_kernels.test_attention import TOKENS, assert_close, with_prefixes
from tests.pallas_kernels.test_delta_rule import Case

ODD_SHAPE = ((1, 2), (24, 40), 16, "bfloat16")


def traced_anew(kernel):
    """Past every cache, so that it sees what a test has patched."""
    return jax.jit(
        lambda *operands, kernels=None: kernel.__wrapped__(*operands, interpret=True), static_argnames="kernels"
    )


@pytest.fixture
def reversed_programs(monkeypatch):
    program_id = pl.program_id
    monkeypatch.setattr(pl, "program_id", lambda axis: pl.num_programs(axis) - 1 - program_id(axis))


@pytest.fixture
def accesses(monkeypatch):
    """(array shape, whether every place touched lies inside it), for each load and store that a kernel runs."""
    log = []

    def watched(access):
        def checked(ref, *index, **options):
            inside, touches = True, True
            for part, length in zip(index, ref.shape, strict=True):
                span = part if isinstance(part, triton_ops.Span) else triton_ops.Span(part, 1)
                places = span.start + jnp.arange(span.size)
                valid = jnp.ones(span.size, bool) if span.valid is None else span.valid
                inside &= jnp.all(~valid | ((places >= 0) & (places < length)))
                touches &= jnp.any(valid)
            jax.debug.callback(lambda fine, shape=ref.shape: log.append((shape, bool(fine))), inside | ~touches)
            return access(ref, *index, **options)

        return checked

    for module in (attention_kernel, scan_kernel, solve_kernel, triton_scan_back, triton_slopes):
        monkeypatch.setattr(module, "load", watched(triton_ops.load))
        monkeypatch.setattr(module, "store", watched(triton_ops.store))
    return log


@pytest.mark.usefixtures("reversed_programs")
def test_attention_holds_with_the_programs_reversed():
    inputs, expected = with_prefixes((129, 64))

    assert_close(traced_anew(attention)(*inputs), expected)


@pytest.mark.usefixtures("reversed_programs")
def test_the_delta_rule_holds_with_the_programs_reversed():
    run = traced_anew(delta_rule)
    for seed in range(8):
        Case(random_forest(seed, TOKENS), ODD_SHAPE, slots=12).check("interpret", run)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(8, "bfloat16"), (72, "float32"), (256, "bfloat16")])
def test_attention_stays_inside_its_arrays(accesses, size, dtype):
    run = traced_anew(attention)
    (query, key, value, ranges, pages), expected = with_prefixes((129, 64), (2, 1), size, dtype)

    assert_close(run(query, key, value, ranges, pages), expected, dtype)
    for forest in many_forests(TOKENS):
        run(query, key, value, forest.ranges(), pages).block_until_ready()

    jax.effects_barrier()
    assert accesses
    assert {shape for shape, fine in accesses if not fine} == set()


@pytest.mark.slow
def test_the_delta_rule_stays_inside_its_arrays(accesses):
    run = traced_anew(delta_rule)
    for forest in [Forest([Node(TOKENS)], TOKENS), *(random_forest(seed, TOKENS) for seed in range(3))]:
        Case(forest, ODD_SHAPE, slots=12).check("interpret", run)
    full_table = Case(Forest([Node(1)] * 5, 5), ODD_SHAPE, capacity=5)
    full_table.check("interpret", run)

    jax.effects_barrier()
    assert accesses
    assert {shape for shape, fine in accesses if not fine} == set()


@pytest.mark.slow
@pytest.mark.usefixtures("reversed_programs")
def test_the_delta_rule_s_slopes_on_random_forests_are_xla_s_and_stay_inside_their_arrays(accesses):
    actual, expected = traced_anew(slopes), jax.jit(partial(pull_back, xla.delta_rule, static_bounds=True))
    for seed in range(3):
        case = Case(random_forest(seed, TOKENS), (*ODD_SHAPE[:3], "float32"), slots=12)
        *tokens, states = case.inputs
        operands, rng = (*tokens, case.table, np.nan_to_num(states)), np.random.default_rng(seed)
        cotangents = tuple(rng.standard_normal(part.shape, np.float32) for part in (tokens[2], states))

        found, wanted = (jax.tree.leaves(way(operands, cotangents)) for way in (actual, expected))

        for one, other in zip(found, wanted, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-4, rtol=1e-4, equal_nan=False)
    jax.effects_barrier()
    assert accesses
    assert {shape for shape, fine in accesses if not fine} == set()


@pytest.mark.parametrize(("queries", "keys"), [(64, 32), (32, 64)])
def test_a_tile_is_visited_only_if_seen_and_masked_only_if_not_whole(queries, keys):
    plan = jax.jit(partial(plan_visits, queries=queries, keys=keys, exact=False))
    for forest in many_forests(256):
        visits = jax.device_get(plan(forest.ranges(), None))
        sees, count = forest.sees(), 256 // keys

        for block, (tiles, ends) in enumerate(zip(*visits, strict=True)):
            lines = slice(block * queries, (block + 1) * queries)
            by_tile = sees[lines][forest.real[lines]].reshape(-1, count, keys)
            some, every = by_tile.any((0, 2)), by_tile.all((0, 2))
            assert list(tiles[: ends[OWN_WHOLE]]) == list(np.flatnonzero(some & every))
            assert list(tiles[ends[OWN_WHOLE] : ends[OWN_MASKED]]) == list(np.flatnonzero(some & ~every))


def test_separate_trees_are_spread_over_many_programs():
    case = Case(Forest([Node(3)] * 255, 788), ((1, 1), (16, 16), 16, "bfloat16"), capacity=300, slots=140)
    program = jax.make_jaxpr(partial(delta_rule, interpret=False))(*case.inputs[:5], case.table, case.inputs[5])

    grids = [step.params["grid_mapping"].grid for step in steps(program.jaxpr, "pallas_call")]

    assert case.table.trees.count == 255
    assert min(np.prod(grid) for grid in grids) >= 255


def steps(jaxpr, primitive):
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from steps(inner, primitive)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_term_of_a_product_adds_eight_bits(count):
    left, right = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)

    actual = jax.jit(lambda *both: triton_ops.product(*(triton_ops.split(x, count) for x in both)))(left, right)

    error = np.abs(actual - left.astype(np.float64) @ right).max() / np.sqrt(64)
    assert 2.0 ** (-8 * count - 2) < error < 2.0 ** (-8 * count + 4)
