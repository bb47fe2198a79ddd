"""A GPU's own forms of the derivatives, against XLA's loops, which meet the oracles in each operation's tests."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Segment, chunk_table, gated_delta_rule, masked_attention
from pallas_kernels.check.samples import Tree, attention_operands, delta_operands, key_ranges

TREE = Tree(37, (3, 5, 20), padding=7, bidirectional=True)


def assert_same_slopes(operation, operands, kernels, dtype):
    if kernels == "xla":
        pytest.skip("it is the reference")

    def slopes(kernels, operands):
        def loss(*operands):
            results = jax.tree.leaves(operation(*operands, kernels=kernels))
            return sum(jnp.sum(one * np.sin(np.arange(one.size)).reshape(one.shape)) for one in results)

        return jax.jit(jax.grad(loss, range(len(operands))))(*operands)

    wide = [operand.astype(np.float32) for operand in operands]
    for actual, expected in zip(slopes(kernels, operands), slopes("xla", wide), strict=True):
        error = np.linalg.norm(np.asarray(actual, np.float32) - expected) / np.linalg.norm(expected)
        assert error < (1e-4 if dtype == "float32" else 0.016)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.costly
def test_attention_with_all_scores_at_once(kernels, dtype):
    *operands, ranges, _ = attention_operands(TREE, (4, 2), 24, dtype)

    assert_same_slopes(lambda *x, kernels: masked_attention(*x, ranges, kernels=kernels), operands, kernels, dtype)


@pytest.mark.parametrize(
    ("dtype", "size", "chunk", "alike"),
    [
        ("float32", 24, 16, 0),
        pytest.param("bfloat16", 128, 64, 0, marks=pytest.mark.thorough),
        pytest.param("bfloat16", 128, 64, 0.9, marks=pytest.mark.thorough),
        pytest.param("float32", 128, 64, 0.9, marks=pytest.mark.slow),
        pytest.param("float16", 24, 16, 0, marks=pytest.mark.slow),
    ],
)
@pytest.mark.costly
def test_the_delta_rule_from_a_stored_state_with_branches_that_share_a_chunk(kernels, dtype, size, chunk, alike):
    """The last branch is a tree of its own, which starts from the same stored state as the first."""
    tree = Tree(2 * chunk + 5, (3, 5, 20, 9), padding=7)
    query, key, *others, _, states = delta_operands(tree, (1, 2), size, dtype, chunk)
    key = alike * key[:1].astype(np.float32) + (1 - alike) * key
    key = (key / np.linalg.norm(key, axis=2, keepdims=True)).astype(query.dtype)
    ends = tree.state + np.array([0, 8, 28])
    trunk = Segment(0, tree.state, source=0, saves=((tree.state, 1),))
    segments = [trunk, Segment(ends[0], 8, source=1), Segment(ends[1], 20, source=1), Segment(ends[2], 9, source=0)]
    table = replace(chunk_table(segments, chunk_size=chunk, capacity=9), subtree_end=key_ranges(tree).last)

    def operation(*x, kernels):
        return gated_delta_rule(*x[:5], table, x[5], kernels=kernels)

    assert_same_slopes(operation, [query, key, *others, states], kernels, dtype)
