from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Segment, chunk_table, gated_delta_rule
from pallas_kernels.tables import MAX_LEVELS
from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node, many_forests, random_forest

TOKENS = 203
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.004}
HEADS = [(1, 1), (1, 4), (2, 4), (2, 6), (4, 16), (4, 24)]
USUAL = [((2, 4), (16, 32), 16, "float32"), *(((1, 1), (128, 128), 64, dtype) for dtype in ("bfloat16", "float16"))]
FOR_MOSAIC = ((1, 2), (64, 64), 64, "float16")
GRID = [
    *product(HEADS, [(16, 32)], [16], TOLERANCE),
    *product([(1, 1)], [(128, 128)], [16, 32, 64], TOLERANCE),
    *product([(2, 6)], [(24, 40)], [32, 64], TOLERANCE),
]


def shapes(grid, quick=USUAL):
    def marks(shape):
        return () if shape in quick else pytest.mark.thorough if shape in USUAL else pytest.mark.slow

    name = "{0[0]}/{0[1]}-{1[0]}x{1[1]}-{2}-{3}".format
    cases = [pytest.param(shape, marks=marks(shape), id=name(*shape)) for shape in grid]
    return lambda test: pytest.mark.usefixtures("usual")(pytest.mark.parametrize("shape", cases)(test))


scan = jax.jit(gated_delta_rule, static_argnames="kernels")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Case:
    """Every other root starts from a stored state. Padding, and the slots that hold no such state, are NaN."""

    def __init__(self, forest, shape=USUAL[0], *, capacity=48, slots=24, **given):
        (key_heads, value_heads), (key_size, value_size), chunk_size, self.dtype = shape
        rng, tokens = np.random.default_rng(0), forest.tokens
        arrays = {
            "query": unit(rng.standard_normal((tokens, key_heads, key_size))),
            "key": unit(rng.standard_normal((tokens, key_heads, key_size))),
            "value": rng.standard_normal((tokens, value_heads, value_size)),
            "log_decay": -np.exp(rng.uniform(-7, 0, (tokens, value_heads))),
            "beta": rng.uniform(0, 1, (tokens, value_heads)),
        }
        arrays |= {name: change(arrays[name]) for name, change in given.items()}
        dtypes = [self.dtype] * 3 + ["float32"] * 2
        typed = (x.astype(jnp.dtype(dtype)) for x, dtype in zip(arrays.values(), dtypes, strict=True))
        free = iter(rng.permutation(slots).tolist())
        kept = [tip for tip in forest.tips[:2] if tip >= 0]
        self.forest = forest
        self.sources = {root: next(free) for root in forest.roots()[::2]}
        self.targets = {token: next(free) for token in {*forest.branch_points(), *kept}}
        self.table = chunk_table(forest.segments(self.sources, self.targets), chunk_size=chunk_size, capacity=capacity)
        states = np.full((slots, value_heads, key_size, value_size), np.nan, np.float32)
        for slot in self.sources.values():
            states[slot] = rng.standard_normal(states.shape[1:])
        self.inputs = [*map(forest.with_nan_padding, typed), states]

    def expected(self, *inputs):
        *tokens, states = inputs or self.inputs
        initial = {root: states[slot] for root, slot in self.sources.items()}
        forest = self.forest
        output, after = oracle.delta_rule(
            *tokens, parent=forest.parent, real=forest.real, initial=initial, keep=self.targets
        )
        states = np.array(states, np.float64)
        for token, slot in self.targets.items():
            states[slot] = after[token]
        return output, states

    def check(self, kernels, run=scan, tolerance=None):
        tolerance = tolerance or TOLERANCE[self.dtype]
        output, states = run(*self.inputs[:5], self.table, self.inputs[5], kernels=kernels)
        expected_output, expected_states = self.expected()
        untouched = np.setdiff1d(np.arange(len(states)), list(self.targets.values()))
        assert output.dtype == states.dtype == jnp.float32
        np.testing.assert_allclose(output, expected_output, rtol=0, atol=tolerance, equal_nan=False)
        np.testing.assert_allclose(states, expected_states, rtol=0, atol=tolerance)
        np.testing.assert_array_equal(np.asarray(states)[untouched], self.inputs[5][untouched])


@shapes(GRID, quick=USUAL[2:])
def test_every_forest_matches_the_token_by_token_oracle(kernels, shape):
    for forest in many_forests(TOKENS):
        Case(forest, shape, slots=12).check(kernels)


KEYS = {
    "repeated": lambda key: key[np.zeros(len(key), int)],
    "alternating": lambda key: key[:1] * (-1.0) ** np.arange(len(key))[:, None, None],
    "periodic": lambda key: key[np.arange(len(key)) % 3],
    "drifting": lambda key: unit(key[:1] + 0.05 * key),
}
LOG_DECAYS = {
    "none": np.zeros_like,
    "slight": lambda g: g * 1e-3,
    "total": lambda g: g - 80,
    "mixed": lambda g: np.where(g < -0.3, -80, g * 1e-2),
}


@shapes([*USUAL, ((1, 1), (128, 128), 64, "float32"), ((2, 4), (16, 32), 64, "bfloat16")], quick=[])
def test_repeated_keys_and_extreme_gates_stay_accurate(kernels, shape):
    forest = Forest([Node(130), Node(3, 0), Node(70, 0)], TOKENS)
    # Here the rounding within a chunk's products outweighs that of the operands, so both narrow dtypes get one bound.
    tolerance = TOLERANCE["float32" if shape[3] == "float32" else "bfloat16"]
    for key, log_decay, beta in product(KEYS.values(), LOG_DECAYS.values(), [np.ones_like, lambda b: 1 - b * 2e-3]):
        case = Case(forest, shape, slots=12, key=key, log_decay=log_decay, beta=beta)
        case.check(kernels, tolerance=tolerance)
        # A query along the key reads back all that was written, errors included.
        case.inputs[0] = case.inputs[1]
        case.check(kernels, tolerance=tolerance)


@pytest.mark.usefixtures("usual")
def test_values_in_the_thousands_do_not_overflow_float16(kernels):
    case = Case(Forest([Node(130), Node(70, 0)], TOKENS), USUAL[2], slots=12, value=lambda value: value * 2000)

    output, _ = scan(*case.inputs[:5], case.table, case.inputs[5], kernels=kernels)

    np.testing.assert_allclose(output, case.expected()[0], rtol=0, atol=2000 * TOLERANCE["float16"], equal_nan=False)


def test_the_deepest_tree_runs_level_by_level(kernels, usual):
    nodes = [Node(20)]
    for level in range(MAX_LEVELS - 1):
        nodes += [Node(3, 2 * level), Node(20, 2 * level)]
    case = Case(Forest(nodes, TOKENS), usual, slots=12)

    assert np.all(np.diff(case.table.level_segments) == 1)
    case.check(kernels)


@pytest.mark.parametrize(
    "options", [pytest.param(255, marks=pytest.mark.thorough), pytest.param(700, marks=pytest.mark.slow)]
)
def test_hundreds_of_options_branch_off_one_question(kernels, options):
    forest = Forest([Node(100), Node(20, 0), *[Node(3, 1)] * options], 120 + 3 * options)

    Case(forest, ((1, 2), (16, 32), 16, "float32"), capacity=forest.tokens).check(kernels)


@pytest.mark.costly
def test_whole_subtrees_may_share_a_chunk(kernels, usual):
    twigs = [Node(1, 0), Node(2, 1), Node(3, 1), Node(1, 3), Node(2, 3), Node(4, 0), Node(1, 0)]
    forest = Forest([Node(21), *twigs], TOKENS)
    case = Case(forest, usual)
    case.targets = {20: case.targets[20]}
    segments = [Segment(0, 21, case.sources[0], ((21, case.targets[20]),)), Segment(21, 14, case.targets[20])]
    case.table = replace(chunk_table(segments, chunk_size=usual[2]), subtree_end=forest.ranges().last)

    case.check(kernels)


@pytest.mark.costly
def test_a_slot_that_is_read_and_then_written_gives_its_new_state_to_every_branch(kernels, usual):
    case = Case(Forest([Node(30), Node(5, 0), Node(7, 0)], 70), usual)
    slot = case.sources[0]
    case.targets = {29: slot}
    segments = [Segment(0, 30, slot, saves=((30, slot),)), Segment(30, 5, slot), Segment(35, 7, slot)]
    case.table = chunk_table(segments, chunk_size=usual[2])

    case.check(kernels)


def test_a_table_that_does_not_list_its_trees_gives_the_same_results(kernels, usual):
    nodes = [Node(20), Node(3, 0), Node(40, 0), Node(9), Node(70), Node(1, 4), Node(2, 4)]
    case = Case(Forest(nodes, TOKENS), usual)
    assert case.table.trees.count == 3

    case.table = replace(case.table, trees=None)

    case.check(kernels)


@pytest.mark.parametrize(
    "tokens", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (16, 63, 64, 65, 128, 1100))]
)
def test_a_pack_may_have_any_length(kernels, usual, tokens):
    for forest in (Forest([Node(tokens)], tokens), random_forest(0, tokens)):
        Case(forest, usual, capacity=tokens // 8 + 12).check(kernels)


@shapes(USUAL)
def test_a_cut_between_chunks_changes_no_bit(kernels, shape):
    row = Case(Forest([Node(64 + 70)], TOKENS), shape, slots=12)
    tree = Case(Forest([Node(64), Node(9, 0), Node(70, 0)], TOKENS, align=64), shape, slots=12)
    places = np.r_[:64, 128:198]
    for packed, plain in zip(tree.inputs[:5], row.inputs, strict=False):
        packed[places] = plain[:134]
    tree.inputs[5][tree.sources[0]] = row.inputs[5][row.sources[0]]

    plain, shared = (scan(*case.inputs[:5], case.table, case.inputs[5], kernels=kernels)[0] for case in (row, tree))

    np.testing.assert_array_equal(shared[places], plain[:134])


@pytest.mark.slow
def test_a_chunk_of_any_length_writes_its_own_lines_and_no_others(kernels, usual):
    for lengths in np.arange(1, 65).reshape(-1, 4).T:
        Case(Forest([*map(Node, lengths[::-1].tolist())], 560), usual, capacity=64).check(kernels)


def test_a_hundred_runs_give_the_same_bits(kernels, usual):
    case = Case(random_forest(0, TOKENS), usual)

    # Only a GPU runs programs side by side, so elsewhere two runs tell as much.
    runs = [
        scan(*case.inputs[:5], case.table, case.inputs[5], kernels=kernels)
        for _ in range(100 if kernels == "pallas" else 2)
    ]

    assert len({tuple(np.asarray(part).tobytes() for part in run) for run in runs}) == 1


@pytest.mark.costly
def test_gradients_match_the_oracle_and_ignore_nan_padding(kernels):
    case = Case(Forest([Node(20), Node(9, 0), Node(18, 0), Node(3)], 90, align=8), capacity=10, slots=4)
    rng = np.random.default_rng(1)
    written = np.array(list(case.targets.values()))
    weights = [rng.standard_normal(x.shape, np.float32) for x in (case.inputs[2], case.inputs[5][written])]

    def weigh(output, states):
        return (output * weights[0]).sum() + (states[written] * weights[1]).sum()

    def loss(*inputs):
        return weigh(*gated_delta_rule(*inputs[:5], case.table, inputs[5], kernels=kernels))

    for index, gradient in enumerate(jax.jit(jax.grad(loss, range(6)))(*case.inputs)):
        direction = rng.standard_normal(gradient.shape)
        expected = oracle.slope(lambda *inputs: weigh(*case.expected(*inputs)), case.inputs, index, direction)
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(expected, rel=1e-4, abs=1e-4)
