import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.engine import models
from tests.engine.models import HYBRID, LLAMA, assert_right, decoder, distinct_tokens, engine, picture, row, run, text

BOTH_MODELS = pytest.mark.parametrize("config", [HYBRID, LLAMA], ids=["hybrid", "llama"])
BOTH_MODES = pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])


@st.composite
def forests(draw):
    """Each row goes on from somewhere in an earlier one. It may add nothing: a twin, or a prefix."""
    lengths = st.sampled_from([0, 1, 2, 3, 5, 31, 63, 64, 65, 140])
    sequences = [text(draw(lengths.filter(bool)), seed=0)]
    for seed in range(1, draw(st.integers(2, 9))):
        parent = draw(st.sampled_from(sequences))
        stem = parent[: draw(st.one_of(st.just(len(parent)), lengths))]
        sequences.append(np.r_[stem, text(draw(lengths) or (0 if len(stem) else 1), seed)][:400])
    rows = []
    for tokens in sequences:
        places = st.integers(0, len(tokens) - 1)
        picks = tuple((len(tokens) - 1, token) for token in (7, 8, 2099))
        reads, hints = draw(st.lists(places, max_size=2)), draw(st.lists(places, max_size=1))
        rows.append(row(tokens, reads=tuple(reads), picks=picks, normalise=draw(st.booleans()), keep_at=tuple(hints)))
    return rows


def probabilities(reads):
    return np.exp(oracle.log_softmax(reads.picks.astype(np.float64)))


@BOTH_MODELS
@settings(max_examples=20, deadline=None, derandomize=True)
@given(rows=forests())
def test_a_forest_is_computed_once_and_moves_only_by_rounding(config, rows):
    shared, unshared = run(engine(config), rows), run(engine(config, reuse=False), rows)

    assert_right(shared, decoder(config))
    for ours, plain in zip(shared.reads, unshared.reads, strict=True):
        np.testing.assert_allclose(probabilities(ours), probabilities(plain), atol=1e-5)
    assert shared.computed_tokens == shared.distinct_tokens == distinct_tokens(rows)
    assert unshared.computed_tokens == sum(len(row.tokens) for row in rows)


@pytest.mark.thorough
@BOTH_MODELS
@settings(max_examples=20, deadline=None, derandomize=True)
@given(rows=forests())
def test_exact_mode_is_bit_identical_with_and_without_sharing(config, rows):
    shared = run(engine(config, exact=True), rows)
    unshared = run(engine(config, exact=True, reuse=False), rows)

    for ours, plain in zip(shared.reads, unshared.reads, strict=True):
        np.testing.assert_array_equal(ours.hidden, plain.hidden)
        np.testing.assert_array_equal(ours.picks, plain.picks)
    assert shared.computed_tokens == shared.distinct_tokens


@BOTH_MODES
@pytest.mark.parametrize("state", [1, 2, 3, 63, 64, 65, 300])
def test_short_branches_continue_their_parent(state, exact):
    rows = [row(text(state, 0), text(length, seed=length)) for length in (1, 2, 3)]
    rows += [row(rows[1].tokens, text(1, seed)) for seed in (4, 5)]

    assert_right(run(engine(exact=exact), rows))


def test_changing_one_branch_changes_no_bit_of_its_siblings():
    def siblings(seed):
        branches = [text(9, 1), text(12, seed), text(5, 200)]
        return run(engine(), [row(text(40, 0), branch) for branch in branches]).reads

    before, after = siblings(2), siblings(3)

    np.testing.assert_array_equal(before[0].hidden, after[0].hidden)
    np.testing.assert_array_equal(before[2].hidden, after[2].hidden)
    assert abs(before[1].hidden - after[1].hidden).max() > 0.1


def test_255_one_token_options_run_once():
    job = run(engine(), [row(text(20, 0), text(1, seed)) for seed in range(1, 256)])

    assert job.computed_tokens == 20 + 255
    assert_right(job)


def test_a_tree_that_forks_at_every_token_runs_once():
    rows = [row(np.array([1 + (leaf >> bit & 1) for bit in range(7)])) for leaf in range(128)]

    job = run(engine(), rows)

    assert job.computed_tokens == 2**8 - 2
    assert_right(job)


@pytest.mark.thorough
def test_a_chain_of_rows_that_each_extend_the_last():
    tokens = text(150, 0)

    assert_right(run(engine(), [row(tokens[:end], text(1, seed=end)) for end in range(1, 150)]))


@BOTH_MODES
def test_a_bidirectional_state_is_shared_whole(exact):
    rows = [
        row(text(70, 0), text(length, length), spans=(70, 70 + length), reads=(0, 69 + length)) for length in (1, 40)
    ]

    job = run(engine(exact=exact), rows)

    assert job.computed_tokens == 70 + 1 + 40
    assert_right(job)


@BOTH_MODES
def test_rows_with_equal_tokens_and_different_masks_share_nothing(exact):
    tokens = text(150, 0)
    rows = [row(tokens, spans=spans) for spans in [(), (150,), (30,), (31,)]] + [row(tokens[:149], spans=(149,))]

    job = run(engine(exact=exact), rows)

    assert job.computed_tokens == 4 * 150 + 149
    assert_right(job)


def test_exact_mode_is_bit_identical_after_a_span_and_across_a_picture():
    seen = ((5, picture((9, 11), 0)),)
    rows = [row(text(45, 0), text(100, 1), text(9, seed), spans=(45,)) for seed in (2, 3)]
    rows += [row(text(200, 4), text(9, seed), pictures=seen) for seed in (5, 6)]

    shared, unshared = run(engine(exact=True), rows), run(engine(exact=True, reuse=False), rows)

    assert shared.computed_tokens < unshared.computed_tokens
    np.testing.assert_array_equal([reads.hidden for reads in shared.reads], [reads.hidden for reads in unshared.reads])


@pytest.mark.costly
def test_pictures_are_told_apart_by_their_pixels_and_may_be_cut():
    small, large, other = picture((2, 3), 0), picture((13, 12), 1), picture((13, 12), 2)
    rows = [
        row(text(190, 0), text(4, seed), pictures=((3, small), (12, second)))
        for second, seed in ((large, 1), (large, 2), (other, 1))
    ]
    running = engine()

    job = run(running, rows)

    assert job.computed_tokens == 12 + 2 * 178 + 3 * 4
    assert running.counts["pictures"] == 3
    assert_right(job)


def test_adapters_share_nothing_and_each_gives_its_own_answer():
    decoders = {"one": models.adapted(decoder(), 1), "two": models.adapted(decoder(), 2)}

    job = run(engine(decoders=decoders), [row(text(30, 0), adapter=name) for name in decoders])

    assert job.computed_tokens == 60
    for task, model in zip(job.tasks, decoders.values(), strict=True):
        np.testing.assert_allclose(task.reads.hidden, oracle.reads(model, task.row)[0], atol=1e-4)
