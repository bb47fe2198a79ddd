"""A GPU's way of running, held against the oracle on whichever device there is."""

import jax
import numpy as np
import pytest

from omnijax.engine.execution import programs
from omnijax.engine.execution.pictures import MOST_PICTURES, PictureEncoder
from omnijax.engine.execution.readout import SENT_WITH_PASS, TILE
from omnijax.engine.planning.planner import Planner
from tests.engine.models import (
    HYBRID,
    LLAMA,
    SHORT,
    assert_right,
    decoder,
    distinct_tokens,
    finish,
    gpu_engine,
    picture,
    row,
    run,
    start,
    text,
)


def ask(state, question, **fields):
    return [row(state, text(10, question), keep_at=(len(state),), **fields)]


@pytest.mark.parametrize("state", [1, 2, 3, 63, 64, 65, 300])
@pytest.mark.costly
def test_short_branches_that_share_a_chunk_of_64_each_continue_their_parent(state):
    rows = [row(text(state, 0), text(length, seed=length)) for length in (1, 2, 3, 40)]
    rows += [row(rows[1].tokens, text(1, seed)) for seed in (4, 5)]

    job = run(gpu_engine(), rows)

    assert job.computed_tokens == distinct_tokens(rows)
    assert_right(job)


@pytest.mark.parametrize("config", [HYBRID, pytest.param(LLAMA, marks=pytest.mark.thorough)], ids=["hybrid", "llama"])
def test_a_long_row_goes_on_from_a_pack_that_is_still_in_flight(config):
    running = gpu_engine(config, usual=(128,))
    job = start(running, [row(text(500, 0), reads=(0, 127, 128, 499), picks=((255, 7), (256, 7)))])

    assert [running.launch() for _ in range(3)] == [True, True, False]
    finish(running)

    assert (job.computed_tokens, running.counts["packs"]) == (500, 4)
    assert_right(job, decoder(config))


def test_a_new_job_starts_from_a_state_that_is_still_in_flight_and_later_from_the_cache():
    running, state = gpu_engine(), text(70, 0)
    jobs = [start(running, ask(state, 1))]
    running.launch()
    jobs.append(start(running, ask(state, 2)))
    assert running.launch()
    finish(running)

    jobs.append(run(running, ask(state, 3)))

    assert [job.computed_tokens for job in jobs] == [80, 10, 10]
    for job in jobs:
        assert_right(job)


def test_255_options_give_more_hidden_states_than_a_pass_sends_back_itself():
    job = run(gpu_engine(), [row(text(20, 0), text(1, seed)) for seed in range(1, 256)])

    assert len(job.hidden) > SENT_WITH_PASS
    assert job.computed_tokens == 20 + 255
    assert_right(job)


def test_logits_and_log_probabilities_of_one_pack_may_fill_several_tiles():
    picks = tuple((at, token) for at in range(40) for token in range(at, 2100, 130))
    rows = [row(text(40, 0), picks=picks, normalise=True), row(text(40, 0), text(3, 1), picks=picks[::7])]

    job = run(gpu_engine(), rows)

    assert len(picks) > 2 * TILE
    assert_right(job)


def test_pictures_are_cut_between_packs_in_flight_and_come_again_from_the_cache():
    running, small, large = gpu_engine(), picture((2, 3), 0), picture((13, 12), 1)

    first = run(running, [row(text(190, 0), text(4, seed), pictures=((3, small), (12, large))) for seed in (1, 2)])
    again = run(running, [row(text(260, 3), pictures=((90, large), (250, small)))])

    assert running.counts["pictures"] == 2
    assert_right(first)
    assert_right(again)


@pytest.mark.thorough
def test_a_bidirectional_span_above_the_largest_bucket_runs_between_usual_packs():
    running = gpu_engine(SHORT, usual=(64,))
    rows = [row(text(100, 0), text(70, 1), spans=(100,), reads=(0, 169), pictures=((5, picture((2, 3), 0)),))]
    jobs = [start(running, rows), start(running, ask(text(200, 2), 3, pictures=((60, picture((3, 3), 1)),)))]

    finish(running)

    for job in jobs:
        assert_right(job, decoder(SHORT))


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated:DeprecationWarning")
@pytest.mark.thorough
def test_the_kernels_read_joined_projections_stored_prefixes_and_shared_chunks():
    running, state = gpu_engine(SHORT, usual=(128,), kernels="interpret"), text(150, 0)
    rows = [row(state, text(length, length), keep_at=(150,)) for length in (1, 2, 3, 70)]

    cold, warm = run(running, rows), run(running, ask(state, 9))

    assert warm.computed_tokens == 10
    assert_right(cold, decoder(SHORT))
    assert_right(warm, decoder(SHORT))


@pytest.mark.thorough
def test_random_traffic_with_packs_in_flight_gets_right_answers_and_leaks_nothing():
    rng, running, kept = np.random.default_rng(0), gpu_engine(), []
    for _ in range(40):
        state = np.r_[
            text(rng.choice([0, 20, 64]), rng.integers(2)), text(rng.choice([1, 40, 200]), rng.integers(2, 8))
        ]
        seeds = rng.integers(8, 14, rng.integers(1, 4))
        kept.append(start(running, [row(state, text(rng.integers(1, 50), n), keep_at=(len(state),)) for n in seeds]))
        for _ in range(rng.integers(4)):
            (running.launch, running.launch, running.collect)[rng.integers(3)]()
            running.trim()
        if rng.random() < 0.2:
            running.drop(kept.pop())
    finish(running)
    running.forget()

    assert not any(job.error for job in kept)
    for job in kept[::2]:
        assert_right(job)
    assert running.cache_bytes == 0


def test_one_buffer_of_integers_is_all_that_a_pass_takes_from_the_host(monkeypatch):
    running, sent, run_block = gpu_engine(), [], programs.run_block

    def watch(*arguments):
        operands = jax.tree.leaves(arguments[:5])
        sent.append([(leaf.dtype, leaf.ndim) for leaf in operands if leaf.sharding.memory_kind == "pinned_host"])
        return run_block(*arguments)

    monkeypatch.setattr(programs, "run_block", watch)

    run(running, ask(text(150, 0), 1, pictures=((3, picture((2, 3), 0)),), picks=((159, 7),)))

    # Each of the two packs is cut in two, and its second call takes nothing from the host.
    assert sent == [[(np.int32, 1)], []] * 2


def test_small_pictures_of_several_jobs_share_a_launch_of_the_tower_and_see_only_themselves(monkeypatch):
    running, launches, launch = gpu_engine(), [], PictureEncoder._launch
    monkeypatch.setattr(PictureEncoder, "_launch", lambda self, own: launches.append(len(own)) or launch(self, own))
    shown = [picture(cells, seed) for seed, cells in enumerate([(2, 3), (5, 1), (1, 1), (4, 7)])]
    rows = [row(text(40, seed), pictures=((1, one), (33, shown[0]))) for seed, one in enumerate(shown[1:])]
    jobs = [start(running, [one]) for one in rows]

    finish(running)
    again = run(running, [row(text(50, 9), pictures=((2, shown[3]), (40, shown[1])))])

    assert launches == [4]
    for job in (*jobs, again):
        assert_right(job)


def test_a_launch_of_the_tower_takes_no_more_pictures_or_tokens_than_it_is_compiled_for():
    encoder = gpu_engine().executor.encoders[None]
    shown = [*(picture((1, 2), seed) for seed in range(MOST_PICTURES + 1)), picture((8, 8), 0), picture((8, 8), 1)]

    for one, features in zip(shown, encoder.each(shown), strict=True):
        assert features.shape == encoder(one).shape
        np.testing.assert_allclose(features[: one.token_count], encoder(one)[: one.token_count], atol=1e-5)


def test_a_lone_job_s_picture_starts_before_its_pack_is_planned_and_never_a_second_time(monkeypatch):
    running, steps, launch, plan = gpu_engine(), [], PictureEncoder._launch, Planner.plan
    monkeypatch.setattr(PictureEncoder, "_launch", lambda *given: steps.append("tower") or launch(*given))
    monkeypatch.setattr(Planner, "plan", lambda *given: steps.append("plan") or plan(*given))

    jobs = [run(running, [row(text(40, seed), pictures=((3, picture((2, 3), 0)),))]) for seed in (0, 1)]

    assert steps == ["tower", "plan", "plan"]
    for job in jobs:
        assert_right(job)


def test_a_fault_of_a_lone_job_s_tower_fails_that_job_and_not_the_engine(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    running, rows = gpu_engine(), [row(text(40, 0), pictures=((3, picture((2, 3), 0)),))]
    with monkeypatch.context() as patched:
        patched.setattr(PictureEncoder, "_launch", exhausted)
        failed = start(running, rows)
        finish(running)

    assert "ran out of memory" in str(failed.error)
    assert_right(run(running, rows))
