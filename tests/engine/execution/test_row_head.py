"""A row head sees every token of its own row, wherever and whenever each was computed."""

from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.engine import sizes
from omnijax.engine.execution import row_head
from omnijax.engine.execution.row_head import RowHead
from omnijax.engine.warm_up import WarmUp
from omnijax.runtime.compilation import compilations
from tests import oracle
from tests.engine.models import CACHE, decoder, engine, finish, gpu_engine, row, run, start, text

STATE = text(200, 0)


class Logits(RowHead):
    """An item is a position, and its score is the logit of that position's own token."""

    COLUMNS = 1

    def __call__(self, hidden, row, output_table):
        return jnp.sum(hidden * output_table[row.tokens], axis=1)[row.items[:, 0]]


def ask(question, state=STATE, step=7, **fields):
    scored = tuple((at,) for at in range(len(state) + 9, -1, -step))
    return [row(state, text(10, question), reads=(), scored=scored, keep_at=(len(state),), **fields)]


def assert_scored(*jobs):
    for task in (task for job in jobs for task in job.tasks):
        tokens, table = task.row.tokens, oracle.array(decoder().output_table)
        logits = np.sum(oracle.hidden(decoder(), tokens, spans=task.row.spans) * table[tokens], axis=1)
        np.testing.assert_allclose(task.reads.scores, logits[np.ravel(task.row.scored)], atol=1e-4)


@pytest.fixture
def running():
    return engine(row_head=Logits(), cache_bytes=CACHE)


@pytest.mark.costly
@pytest.mark.parametrize("make", [engine, pytest.param(gpu_engine, marks=pytest.mark.thorough)])
def test_tokens_come_from_this_pack_from_earlier_ones_and_from_the_cache(make):
    running = make(row_head=Logits(), cache_bytes=CACHE)
    cold = [start(running, ask(1)), start(running, ask(2)), start(running, ask(1, text(30, 5)))]
    finish(running)

    warm = run(running, ask(3))

    assert_scored(*cold, warm)
    assert warm.computed_tokens == 10


@pytest.mark.costly
def test_a_prefix_that_a_row_without_scores_left_serves_too(running):
    run(running, [row(STATE, keep_at=(len(STATE),))])

    assert_scored(job := run(running, ask(1)))
    assert job.computed_tokens == 10


@pytest.mark.costly
def test_hidden_states_count_towards_the_cache(running):
    plain = engine(cache_bytes=CACHE)
    for one in (running, plain):
        run(one, [row(STATE[:128], keep_at=(128,))])

    assert running.cache_bytes - plain.cache_bytes == 128 * 32 * np.dtype(np.float32).itemsize


def test_a_size_that_is_not_compiled_holds_up_no_other_job(running, monkeypatch):
    run(running, ask(1))
    compiled, later = Future(), []
    monkeypatch.setattr(sizes, "in_background", lambda *call: later.append(call) or compiled)
    wide, usual = start(running, ask(2, step=1)), start(running, ask(3))

    while not usual.ended or not later:
        running.step()
    assert not wide.ended
    ((compile_head, size),) = later
    compiled.set_result(compile_head(size))
    finish(running)

    assert_scored(wide, usual)


def test_nothing_compiles_after_a_warm_up(running):
    WarmUp(running, 128, threads=1).run()
    before = compilations().count

    run(running, ask(1))

    assert compilations().count == before


def test_a_fault_in_the_head_fails_its_job_and_no_later_one(running, monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    run(running, ask(1))
    with monkeypatch.context() as patched:
        patched.setattr(row_head, "_serve", fail)
        failed = start(running, ask(2))
        finish(running)

    assert "out of memory" in str(failed.error)
    assert_scored(run(running, ask(3)))


@pytest.mark.slow
def test_a_span_longer_than_any_pack_is_scored(running):
    assert_scored(*(run(running, ask(question, spans=(200, 210))) for question in (1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_in_exact_mode_sharing_changes_no_bit_of_a_score(dtype):
    shared, alone = (engine(row_head=Logits(), exact=True, dtype=dtype, reuse=reuse) for reuse in (True, False))

    together = run(shared, [*ask(1), *ask(2)])

    np.testing.assert_array_equal(together.scores, run(alone, [*ask(1), *ask(2)]).scores)
    assert together.computed_tokens < 2 * len(STATE)
