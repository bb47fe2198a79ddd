from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import KeyRanges, Pages, PageTable, masked_attention
from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node, many_forests, random_forest

TOKENS = 203
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.016, "float16": 0.002}
HEADS = [(1, 1), (4, 1), (4, 2), (6, 2), (16, 4), (24, 4)]
USUAL = [((4, 2), 16, "float32"), ((6, 2), 72, "bfloat16"), ((6, 2), 72, "float16")]
FOR_MOSAIC = ((2, 1), 64, "bfloat16")
GRID = [
    FOR_MOSAIC,
    *product(HEADS, [16], TOLERANCE),
    *product([(6, 2)], [64, 72, 128, 256], TOLERANCE),
    ((16, 4), 256, "bfloat16"),
    ((24, 4), 256, "float32"),
]
MARKS = {USUAL[0]: (), USUAL[1]: pytest.mark.thorough, USUAL[2]: pytest.mark.thorough}
SHAPES = [
    pytest.param(*shape, marks=MARKS.get(shape, pytest.mark.slow), id="{0[0]}/{0[1]}-{1}-{2}".format(*shape))
    for shape in GRID
]

attend = jax.jit(masked_attention, static_argnames=["exact", "kernels"])


def operands(forest, heads=(4, 2), size=16, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    arrays = (rng.standard_normal((forest.tokens, count, size)) for count in (heads[0], heads[1], heads[1]))
    return [forest.with_nan_padding(array.astype(jnp.dtype(dtype))) for array in arrays]


def stored(prefixes, like, *, pool=12, listed=20):
    """Scatter (keys, values, first query, end query) over a pool that is otherwise NaN."""
    keys, values = np.full((2, pool, 64, *like.shape[1:]), np.nan, like.dtype)
    free = iter(np.random.default_rng(0).permutation(pool))
    entries = []
    for prefix_keys, prefix_values, first, last in prefixes:
        for start in range(0, len(prefix_keys), 64):
            page, length = next(free), min(64, len(prefix_keys) - start)
            keys[page, :length] = prefix_keys[start : start + 64]
            values[page, :length] = prefix_values[start : start + 64]
            entries.append((page, length, first, last))
    table = np.array(entries + [(0, 0, 0, 0)] * (listed - len(entries)), np.int32)
    return Pages(jnp.asarray(keys), jnp.asarray(values), PageTable(*table.T))


def with_prefixes(lengths, heads=(4, 2), size=16, dtype="float32"):
    """Three trees: one off its own prefix, one off nothing, and one off the first prefix and then another."""
    forest = Forest([Node(40), Node(30, 0), Node(3, 0), Node(5), Node(60, None, True), Node(50, 4)], TOKENS)
    query, key, value = operands(forest, heads, size, dtype)
    one, two = (operands(Forest([Node(n)], n), heads, size, dtype, seed)[1:] for seed, n in enumerate(lengths, 1))
    prefixes = [(*one, 0, 73), (*one, 78, 188), (*two, 78, 188)]
    return (query, key, value, forest.ranges(), stored(prefixes, key)), after_prefixes(
        prefixes, forest, query, key, value
    )


def after_prefixes(prefixes, forest, query, key, value):
    at = np.arange(forest.tokens)[:, None]
    sees = np.hstack(
        [*(((first <= at) & (at < last)).repeat(len(k), 1) for k, _, first, last in prefixes), forest.sees()]
    )
    every_key = np.concatenate([*(prefix[0] for prefix in prefixes), key])
    every_value = np.concatenate([*(prefix[1] for prefix in prefixes), value])
    return oracle.attention(query, every_key, every_value, sees)


def assert_close(actual, expected, dtype="float32"):
    assert actual.dtype == dtype
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=TOLERANCE[dtype], equal_nan=False)


@pytest.mark.usefixtures("usual")
@pytest.mark.parametrize(("heads", "size", "dtype"), SHAPES)
def test_every_mask_matches_the_dense_oracle(kernels, heads, size, dtype):
    for forest in many_forests(TOKENS):
        inputs = operands(forest, heads, size, dtype)

        actual = attend(*inputs, forest.ranges(), kernels=kernels)

        assert_close(actual, oracle.attention(*inputs, forest.sees()), dtype)


@pytest.mark.usefixtures("usual")
@pytest.mark.parametrize(("heads", "size", "dtype"), SHAPES)
def test_each_tree_sees_its_own_stored_prefix(kernels, heads, size, dtype):
    for lengths in [(0, 0), (1, 63), (64, 65), (127, 128), (129, 1), (256, 200)]:
        inputs, expected = with_prefixes(lengths, heads, size, dtype)

        assert_close(attend(*inputs, kernels=kernels), expected, dtype)


@pytest.mark.parametrize(
    "tokens", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (16, 63, 64, 65, 128, 1100))]
)
def test_a_pack_may_have_any_length(kernels, usual, tokens):
    for forest in (Forest([Node(tokens)], tokens), random_forest(0, tokens)):
        inputs = operands(forest, *usual)

        actual = attend(*inputs, forest.ranges(), kernels=kernels)

        assert_close(actual, oracle.attention(*inputs, forest.sees()), usual[2])


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("state", [2, 63, 64, 65, 129])
def test_information_flows_only_where_the_mask_lets_it(kernels, usual, state, bidirectional):
    forest = Forest([Node(state, None, bidirectional), Node(30, 0), Node(30, 0)], TOKENS)
    inputs = operands(forest, *usual)

    def changed_by(token):
        other = [x.copy() for x in inputs]
        for array in other:
            array[token] += 1
        other[2][token] += 64  # Even a small weight then shows in 16 bits.
        before, after = (attend(*x, forest.ranges(), kernels=kernels) for x in (inputs, other))
        return np.flatnonzero((np.asarray(before) != np.asarray(after)).any((1, 2))).tolist()

    assert changed_by(state) == list(range(state, state + 30))
    assert changed_by(state - 1) == list(range(0 if bidirectional else state - 1, state + 60))


@pytest.mark.parametrize("tokens", [100, 300])
@pytest.mark.parametrize("offset", [-4000, -100, -29, -26, 60, 68, 90, 4000])
@pytest.mark.costly
def test_stored_keys_may_score_far_above_or_below_a_query_s_own(kernels, tokens, offset):
    """Half the queries see nothing else, so that their own key is no guide at all."""
    forest = Forest([Node(tokens)], tokens)
    query, key, value = (np.round(part * 4) / 4 for part in operands(forest))
    prefix = [np.round(part * 4) / 4 for part in operands(Forest([Node(300)], 300), seed=1)[1:]]
    query[..., 0], key[..., 0], prefix[0][..., 0] = 4, 0, offset
    at = np.arange(tokens, dtype=np.int32)
    ranges = KeyRanges(at % (tokens // 2), np.full(tokens, tokens // 2, np.int32))
    sees = np.hstack([np.ones((tokens, 300), bool), (ranges.first <= at[:, None]) & (at[:, None] < ranges.last)])

    actual = attend(query, key, value, ranges, stored([(*prefix, 0, tokens)], key), kernels=kernels)

    assert_close(actual, oracle.attention(query, np.vstack([prefix[0], key]), np.vstack([prefix[1], value]), sees))


@pytest.mark.parametrize(("shape", "scale"), [(USUAL[0], 8), (USUAL[2], 128)], ids=["float32", "float16"])
def test_large_scores_do_not_overflow(kernels, shape, scale):
    forest = random_forest(1, TOKENS)
    query, key, value = operands(forest, *shape)
    query, key = np.round(query * scale), np.round(key * scale)

    actual = attend(query, key, value, forest.ranges(), kernels=kernels)

    assert_close(actual, oracle.attention(query, key, value, forest.sees()), shape[2])


@pytest.mark.parametrize("tokens", [TOKENS, 512])
def test_float16_weights_do_not_overflow_where_other_keys_outscore_a_query_s_own(kernels, usual, tokens):
    """This is a picture: one bidirectional span. Its scores differ by 16, and float16 ends at e to the 11."""
    forest = Forest([Node(tokens, bidirectional=True)], tokens)
    query, key, value = operands(forest, *(usual[:2] if usual == FOR_MOSAIC else USUAL[2][:2]), "float16")
    query[..., 0], key[..., 0] = 17, np.where(np.arange(tokens) % 50 == 7, 8, 0)[:, None]

    actual = attend(query, key, value, forest.ranges(), kernels=kernels)

    assert_close(actual, oracle.attention(query, key, value, forest.sees()), "float16")


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(16, "float32"), *(pytest.param(*x, marks=pytest.mark.slow) for x in product([64, 256], TOLERANCE))],
)
def test_exact_mode_gives_the_same_bits_in_a_row_a_tree_and_off_a_prefix(kernels, size, dtype):
    row = Forest([Node(128 + 70)], 384)
    inputs = operands(row, size=size, dtype=dtype)

    def run(forest, places, tokens, prefixes=()):
        packed = operands(forest, size=size, dtype=dtype, seed=1)
        for array, source in zip(packed, inputs, strict=True):
            array[places] = source[tokens]
        return attend(*packed, forest.ranges(), stored(prefixes, inputs[1]), exact=True, kernels=kernels)[places]

    whole, tail = np.arange(198), np.arange(128, 198)
    plain = run(row, whole, whole)
    tree = Forest([Node(5), Node(128), Node(9, 1), Node(70, 1)], 384, align=64)
    alone = Forest([Node(3), Node(70)], 384, align=64)

    assert_close(plain, oracle.attention(*inputs, row.sees())[whole], dtype)
    np.testing.assert_array_equal(run(tree, np.r_[64:192, 256:326], whole), plain)
    np.testing.assert_array_equal(
        run(alone, tail - 64, tail, [(inputs[1][:128], inputs[2][:128], 64, 134)]), plain[tail]
    )


@pytest.mark.parametrize("lengths", [(1, 24, 63, 65, 64, 3), (63, 127, 63, 63, 4, 1), (63, 63, 63, 63, 5, 300)])
def test_a_large_pack_reads_many_part_filled_pages(kernels, usual, lengths):
    """XLA lists their keys without gaps, in groups of 256: here there are fewer, and more."""
    forest = Forest([Node(45)] * len(lengths), 280)
    query, key, value = operands(forest, *usual)
    prefixes = [
        (*operands(Forest([Node(length)], length), *usual, seed=span.stop)[1:], span.start, span.stop)
        for length, span in zip(lengths, forest.spans, strict=True)
    ]

    actual = attend(query, key, value, forest.ranges(), stored(prefixes, key, pool=12, listed=12), kernels=kernels)

    assert_close(actual, after_prefixes(prefixes, forest, query, key, value), usual[2])


def test_a_hundred_runs_give_the_same_bits(kernels, usual):
    inputs, _ = with_prefixes((129, 64), *usual)

    # Only a GPU runs programs side by side, so elsewhere two runs tell as much.
    runs = [np.asarray(attend(*inputs, kernels=kernels)) for _ in range(100 if kernels == "pallas" else 2)]

    assert len({run.tobytes() for run in runs}) == 1


@pytest.mark.costly
def test_gradients_match_the_oracle_and_ignore_nan_padding(kernels):
    forest = Forest([Node(20, None, True), Node(9, 0), Node(30, 0)], 100, align=16)
    rng = np.random.default_rng(0)
    prefix = operands(Forest([Node(70)], 70), seed=1)[1:]
    pages = stored([(*prefix, 0, 78)], prefix[0], pool=3, listed=3)
    inputs = [*operands(forest), pages.keys, pages.values]
    weights = rng.standard_normal(inputs[0].shape, np.float32)
    sees = np.hstack([forest.real[:, None].repeat(70, 1), forest.sees()])

    def loss(query, key, value, *pools):
        ranges = KeyRanges(*map(jnp.asarray, forest.ranges()))
        return (
            masked_attention(query, key, value, ranges, Pages(*pools, pages.table), kernels=kernels) * weights
        ).sum()

    def expected_loss(query, key, value, *pools):
        keys, values = (np.concatenate(np.asarray(pool)[pages.table.page[:2]])[:70] for pool in pools)
        return (oracle.attention(query, np.vstack([keys, key]), np.vstack([values, value]), sees) * weights).sum()

    for index, gradient in enumerate(jax.jit(jax.grad(loss, range(5)))(*inputs)):
        direction = rng.standard_normal(gradient.shape)
        expected = oracle.slope(expected_loss, inputs, index, direction)
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(expected, rel=1e-4, abs=1e-4)
