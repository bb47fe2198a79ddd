"""A server is ready once its first buckets are compiled, and the finer ones follow in the background."""

import threading
from dataclasses import replace

import jax
import pytest

from omnijax.engine.execution.compiling import in_background
from omnijax.engine.warm_up import WarmUp
from omnijax.runner import Runner
from omnijax.runtime.compilation import compilations
from omnijax.settings import Settings
from tests.engine.models import LLAMA, assert_right, decoder, gpu_engine, picture, row, run, text
from tests.serving.hosting import wait_until

ONE_LAYER = replace(LLAMA, layer_types=("full_attention",), mrope_section=(4, 2, 2))
SMALL_PICTURE = picture((2, 3), 0)


def ready_engine():
    running = gpu_engine(ONE_LAYER)
    warming = WarmUp(running, 128, threads=2)
    warming.run(leave_finer=True)
    return running, warming


def padded_size(running, rows):
    """Give the tokens that `rows` take with their padding, after checking their answers."""
    before = running.counts["padding_tokens"]
    job = run(running, rows)
    assert_right(job, decoder(ONE_LAYER))
    return job.computed_tokens + running.counts["padding_tokens"] - before


def complete(warming):
    warming.go_on_in_background()
    wait_until(lambda: warming.finished, 300)


@pytest.mark.costly
def test_no_request_waits_for_the_compiler_while_finer_buckets_come_into_use():
    jax.clear_caches()  # What other tests have compiled must not count.
    running, warming = ready_engine()
    tower = running.executor.encoders[None]
    picks = tuple((29, token) for token in range(300))

    def ask_ordinary_things():
        running.forget()
        before = compilations().count
        sizes = [
            padded_size(running, [row(text(30, 0), reads=tuple(range(30)), picks=picks, normalise=True)]),
            padded_size(running, [row(text(30, 1), pictures=((2, SMALL_PICTURE),))]),
            padded_size(running, [row(text(150, 2), pictures=((2, picture((11, 11), 1)),))]),
        ]
        assert compilations().count == before
        return sizes, tower.bucket(SMALL_PICTURE.token_count)

    assert ask_ordinary_things() == ([128, 128, 256], 512)
    complete(warming)
    assert ask_ordinary_things() == ([64, 64, 192], 256)


@pytest.mark.costly
def test_compiling_in_the_background_leaves_the_answers_and_the_cache_alone():
    running, warming = ready_engine()
    state = text(70, 0)
    run(running, [row(state, text(5, 1), keep_at=(70,))])

    warming.go_on_in_background()
    jobs = [run(running, [row(state, text(5, seed))]) for seed in range(2, 12)]
    wait_until(lambda: warming.finished, 300)
    jobs.append(run(running, [row(state, text(5, 12))]))

    for job in jobs:
        assert job.computed_tokens == 5
        assert_right(job, decoder(ONE_LAYER))


def test_a_bucket_that_fails_to_compile_is_stood_in_for_and_holds_up_no_other(monkeypatch, caplog):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: ptxas exited with 1")

    running, warming = ready_engine()
    monkeypatch.setattr(running.executor, "compile", refuse)

    complete(warming)

    assert "the bucket of 64 could not be compiled" in caplog.text
    assert padded_size(running, [row(text(30, 0))]) == 128
    assert running.executor.encoders[None].bucket(SMALL_PICTURE.token_count) == 256


@pytest.mark.parametrize(
    ("exact", "threads", "left"), [(True, 2, {192}), (False, 1, set())], ids=["exact", "one-thread"]
)
def test_no_picture_is_left_to_the_background_in_exact_mode_and_nothing_with_one_thread(
    monkeypatch, exact, threads, left
):
    running, compiled = gpu_engine(ONE_LAYER, usual=(128, 192, 256), exact=exact), []
    monkeypatch.setattr(running.executor, "compile", lambda _, layout: compiled.append(len(layout.pack.tokens)))
    for name in ("compile_picture", "rehearse"):
        monkeypatch.setattr(running.executor, name, lambda *_: None)

    WarmUp(running, 256, threads=threads).run(leave_finer=True)

    assert (set(compiled), running.sizes.missing) == ({128, 192, 256} - left, left)
    assert not running.executor.encoders[None].compiling


def warm_the_smallest(running):
    warming = WarmUp(running, 1, threads=1)
    warming.run()
    complete(warming)


def test_a_smaller_warm_up_takes_nothing_out_of_use_that_a_larger_one_compiled():
    running = gpu_engine(ONE_LAYER)
    WarmUp(running, 128, threads=1).run()

    warm_the_smallest(running)

    assert running.sizes.usable == running.buckets
    assert not running.executor.encoders[None].is_slow(picture((11, 11), 1))


def test_a_bucket_compiles_on_demand_even_after_a_larger_one_has_and_then_stays_in_use():
    running = gpu_engine(ONE_LAYER, usual=(64, 128, 256))
    warm_the_smallest(running)
    running.sizes.compile_later(256).result()
    assert running.sizes.usable.usual == (64, 256)

    run(running, [row(text(120, 0))])
    wait_until(lambda: not running.sizes.compiling, 300)

    assert running.sizes.usable == running.buckets
    warm_the_smallest(running)
    assert running.sizes.usable == running.buckets


def test_a_larger_warm_up_brings_into_use_what_a_smaller_one_left_out():
    running = gpu_engine(ONE_LAYER)
    warm_the_smallest(running)

    warming = WarmUp(running, 128, threads=1)
    warming.run()
    complete(warming)

    assert running.sizes.usable == running.buckets


def test_stopping_drops_the_buckets_that_wait_for_the_compiler_until_they_are_wanted_again(tiny_folder, monkeypatch):
    runner, compiled = Runner.open(Settings(tiny_folder("open-jev"), cache_mb=1)), []
    begun, may_end = threading.Event(), threading.Event()
    sizes, (first, second, third) = runner.engine.sizes, runner.engine.buckets.usual[:3]

    def compile_slowly(_, layout):
        begun.set()
        may_end.wait(60)
        compiled.append(len(layout.pack.tokens))

    monkeypatch.setattr(runner.engine.executor, "compile", compile_slowly)
    sizes.defer_the_unwarmed()
    for bucket in (first, second, third):
        sizes.compile_later(bucket)
    begun.wait(60)

    runner.stop_compiling()

    assert runner.compiling
    may_end.set()
    in_background(int).result()
    assert (compiled, runner.compiling) == ([first], False)
    sizes.compile_later(third).result()
    assert compiled == [first, third]
    assert sizes.usable.usual == (first, third)
