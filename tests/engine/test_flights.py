"""What the engine promises while a pack is in flight, and the next one leans on it."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from omnijax.engine.execution import executor
from omnijax.engine.execution.readout import NOT_FINITE, Pending
from omnijax.errors import InferenceError
from omnijax.model.vision import VisionTower
from tests.engine.models import (
    POISON,
    VISION,
    assert_right,
    finish,
    gpu_engine,
    healthy_text,
    picture,
    poisoned,
    randomised,
    row,
    run,
    start,
)

STATE = healthy_text(70, 0)
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.5GiB"
# jax raises the first kind from a program's first call, and the second from its later ones.
DEVICE_FAULTS = pytest.mark.parametrize("kind", [jax.errors.JaxRuntimeError, ValueError])


@pytest.fixture
def running():
    return gpu_engine(decoders={None: poisoned()})


def ask(question, state=STATE, **fields):
    return [row(state, healthy_text(10, question), **{"keep_at": (len(state),)} | fields)]


def launched(running, *requests):
    """Put one more pack in flight, with a job for each request."""
    jobs = [start(running, rows) for rows in requests]
    assert running.launch()
    return jobs


def assert_answered(*jobs):
    for job in jobs:
        assert job.error is None
        assert_right(job)


@pytest.fixture
def fail_once(monkeypatch, running):
    """Make the next launch or fetch raise, and spoil the store as a real fault would."""

    def fail_once(stage, error):
        owner, name = {"launch": (executor, "continue_"), "fetch": (Pending, "fetch")}[stage]
        real = getattr(owner, name)

        def fail(*_, **__):
            monkeypatch.setattr(owner, name, real)
            if memory := running.executor._memory:
                running.executor._memory = jax.tree.map(lambda part: part + 1, memory)
            raise error

        monkeypatch.setattr(owner, name, fail)

    return fail_once


def test_a_failing_job_spares_its_neighbours_and_the_pack_that_leans_on_theirs(running):
    bad, beside = launched(running, [row(np.r_[STATE, POISON])], ask(1))
    (behind,) = launched(running, ask(2))
    assert behind.computed_tokens == 10

    finish(running)

    assert str(bad.error) == NOT_FINITE
    assert_answered(beside, behind)
    assert beside.computed_tokens + behind.computed_tokens == 70 + 10 + 10


def test_a_failing_pack_spares_the_one_before_it_and_its_state(running):
    (before,) = launched(running, ask(1))
    (bad,) = launched(running, [row(np.r_[STATE, POISON])])

    finish(running)
    later = run(running, ask(2))

    assert isinstance(bad.error, InferenceError)
    assert_answered(before, later)
    assert (before.computed_tokens, later.computed_tokens) == (80, 10)


def test_a_state_that_is_not_finite_fails_all_that_lean_on_it_and_is_not_cached(running):
    state = np.r_[POISON, STATE]
    (first,) = launched(running, ask(1, state))
    second, other = launched(running, ask(2, state), ask(3, healthy_text(9, 5), keep_at=()))

    finish(running)

    assert str(first.error) == str(second.error) == NOT_FINITE
    assert_answered(other)
    assert running.cache_bytes == 0


def test_a_row_that_fails_in_its_last_pack_is_not_remembered(running):
    rows = [row(np.r_[healthy_text(200, 0), POISON], reads=(5,), remember=True)]

    for _ in range(2):
        job = start(running, rows)
        finish(running)
        assert isinstance(job.error, InferenceError)
    assert running.cache_bytes == 0


def test_a_row_is_not_remembered_before_its_pack_is_collected(running):
    rows = [row(STATE, remember=True)]
    jobs = [*launched(running, rows), start(running, rows)]

    finish(running)
    jobs.append(run(running, rows))

    assert_answered(*jobs)
    assert jobs[-1].computed_tokens == 0


def test_a_picture_is_not_cached_when_only_the_cells_beyond_its_first_pack_are_not_finite():
    # Without attention, a damaged position reaches only the bottom of a picture.
    tower = randomised(lambda: VisionTower(replace(VISION, depth=0), rngs=nnx.Rngs(0)), seed=1)
    tower.pos_embed.weight[...] = tower.pos_embed.weight[...].at[-1].set(np.nan)
    running = gpu_engine(seeing=tower)

    job = start(running, [row(healthy_text(260, 0), pictures=((100, picture((13, 12), 0)),))])
    finish(running)

    assert isinstance(job.error, InferenceError)
    assert running.cache_bytes == 0


def test_a_dropped_job_gets_no_further_pack_and_the_one_that_leans_on_it_goes_on(running):
    (leaver,) = launched(running, [row(healthy_text(600, 0))])
    (stayer,) = launched(running, ask(1, healthy_text(600, 0)[:150], keep_at=()))

    running.drop(leaver)

    assert finish(running) == [stayer]
    assert_answered(stayer)
    assert running.counts["computed_tokens"] <= 2 * 128
    assert running.cache_bytes == 0


def test_the_failure_of_a_dropped_job_s_pack_falls_on_nobody_else(running):
    (leaver,) = launched(running, [row(np.r_[STATE, POISON], keep_at=(70,))])
    running.drop(leaver)
    (stayer,) = launched(running, ask(1))
    assert stayer.computed_tokens == 10

    assert finish(running) == [stayer]
    assert_answered(stayer)


@pytest.mark.parametrize("stage", ["launch", "fetch"])
def test_an_interrupt_ends_every_job_and_leaves_the_engine_usable(running, fail_once, stage):
    run(running, ask(1))
    jobs = [*launched(running, ask(2)), start(running, [row(healthy_text(300, 1))])]
    fail_once(stage, KeyboardInterrupt())

    with pytest.raises(KeyboardInterrupt):
        running.step()

    assert finish(running) == jobs
    assert all("interrupted" in str(job.error) for job in jobs)
    assert_answered(run(running, ask(3)))


@DEVICE_FAULTS
@pytest.mark.parametrize("stage", ["launch", "fetch"])
def test_after_a_fault_of_the_device_its_jobs_run_again_and_trust_no_stored_state(running, fail_once, stage, kind):
    run(running, ask(1))
    jobs = [start(running, ask(question)) for question in (2, 3)]
    fail_once(stage, kind(OUT_OF_MEMORY))
    running.launch()
    jobs.append(start(running, ask(4)))

    finish(running)

    assert_answered(*jobs)


@DEVICE_FAULTS
def test_an_error_that_shows_only_at_fetch_fails_a_lone_job_but_not_the_one_behind_it(running, fail_once, kind):
    (failed,), (behind,) = launched(running, ask(1)), launched(running, ask(2))
    fail_once("fetch", kind(OUT_OF_MEMORY))

    finish(running)

    assert "out of memory" in str(failed.error)
    assert_answered(behind)


def test_a_launch_that_fails_spares_the_pack_in_flight(running, fail_once):
    (before,) = launched(running, ask(1))
    fail_once("launch", jax.errors.JaxRuntimeError(OUT_OF_MEMORY))
    (failed,) = launched(running, ask(2))

    finish(running)

    assert "out of memory" in str(failed.error)
    assert_answered(before, run(running, ask(3)))


def test_a_mistake_of_our_own_is_not_taken_for_a_fault_of_the_device(running, fail_once):
    start(running, ask(1))
    fail_once("launch", ValueError("shapes do not match"))

    with pytest.raises(ValueError, match="shapes"):
        running.step()


def test_a_store_that_another_thread_loses_costs_no_job_its_answer(running):
    jobs = [*launched(running, ask(1)), start(running, ask(2))]

    running.executor.discard_store()
    finish(running)

    assert_answered(*jobs)


def test_the_engine_is_waiting_only_while_a_running_pack_holds_all_of_its_work(running, monkeypatch):
    monkeypatch.setattr(Pending, "is_ready", lambda _: False)
    seen = [running.waiting]
    first = start(running, ask(1))
    seen.append(running.waiting)
    running.launch()
    seen.append(running.waiting)
    second = start(running, ask(2))
    seen.append(running.waiting)
    running.launch()
    seen.append(running.waiting)
    monkeypatch.setattr(Pending, "is_ready", lambda _: True)

    assert [*seen, running.waiting] == [False, False, True, False, True, False]
    finish(running)
    assert_answered(first, second)
