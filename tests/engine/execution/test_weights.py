"""Weights that are arranged for speed: joined projections, and a lone adapter merged."""

import gc
import itertools
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.engine.execution import weights
from omnijax.engine.execution.weights import Decoders
from omnijax.model.layers import GatedMLP, Lora, SharedInput
from pallas_kernels.matrix_product.operands import Transposed
from tests import oracle
from tests.engine.models import SHORT, adapted, assert_right, decoder, gpu_engine, row, run, text


def adapters(count, base=None):
    base = base or decoder(SHORT)
    return {f"adapter {seed}": adapted(base, seed) for seed in range(count)} or {None: nnx.clone(base)}


@pytest.fixture
def transposing(monkeypatch):
    """Arrange the matrices as on Hopper."""
    monkeypatch.setattr(weights, "wants_transposed", lambda *_: True)


def arrange(decoders):
    return [decoders.weights(adapter, (0,), arranged=True) for adapter in decoders]


def modules_of(kind, arranged):
    layers = [layer.modules() for layer in arranged.blocks[0].modules()]
    return [module for layer in layers for _, module in nnx.iter_modules(layer) if isinstance(module, kind)]


def contents(decoders):
    return [
        (jax.tree_util.keystr(path), leaf.dtype, leaf.shape, np.asarray(leaf).tobytes())
        for path, leaf in jax.tree.leaves_with_path(dict(decoders))
    ]


def device_bytes():
    """Count the matrices. The tiny vectors are copied on purpose, into one array a call."""
    return sum(array.nbytes for array in jax.live_arrays() if array.ndim > 1)


@pytest.mark.costly
def test_a_lone_adapter_is_merged_into_joined_projections_and_gives_the_oracle_s_answer():
    model = adapted(decoder(), 1)
    running = gpu_engine(decoders={None: model})

    job = run(running, [row(text(40, 0), picks=((39, 7),), normalise=True)])

    assert_right(job, model)
    assert not modules_of(Lora, running.executor.weights(None))
    assert all(module.joined is not None for module in modules_of(SharedInput, running.executor.weights(None)))


@pytest.mark.costly
def test_two_adapters_share_joined_projections_and_each_gives_its_own_answer():
    models = adapters(2)
    running = gpu_engine(decoders=models)

    job = run(running, [row(text(30, 0), adapter=name) for name in models])

    for task, model in zip(job.tasks, models.values(), strict=True):
        np.testing.assert_allclose(task.reads.hidden, oracle.reads(model, task.row)[0], atol=1e-4)
    one, two = map(running.executor.weights, models)
    assert len(modules_of(Lora, one)) == len(modules_of(Lora, two)) > 0
    for own, twin in zip(modules_of(SharedInput, one), modules_of(SharedInput, two), strict=True):
        assert own.joined.get_value() is twin.joined.get_value()


@pytest.mark.costly
@pytest.mark.parametrize("count", [1, 2])
def test_transposed_matrices_give_the_oracle_s_answers(transposing, count):
    models = adapters(count)
    running = gpu_engine(decoders=models)

    job = run(running, [row(text(30, 0), adapter=name) for name in models])

    arranged = running.executor.weights("adapter 0")
    assert all(isinstance(one.operands()[0], Transposed) for one in modules_of(SharedInput, arranged))
    assert all(isinstance(one.down_proj.operand(), Transposed) for one in modules_of(GatedMLP, arranged))
    for task, name in zip(job.tasks, models, strict=True):
        expected = oracle.reads(adapters(count)[name], task.row)[0]
        np.testing.assert_allclose(task.reads.hidden, expected, atol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_published_arrays_come_back_bit_for_bit(transposing, count, dtype):
    base = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim == 2 else leaf, decoder(SHORT))
    decoders = Decoders(adapters(count, base))

    for _ in range(2):
        arrange(decoders)
        assert decoders.borrow(contents) == contents(adapters(count, base))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_the_device_never_keeps_a_second_copy(transposing, count, monkeypatch):
    # A CPU's host array would be a view that keeps the device's alive.
    monkeypatch.setattr(np, "asarray", lambda array, *rest, **options: np.array(array, *rest))
    decoders = Decoders(adapters(count, jax.tree.map(jnp.copy, decoder(SHORT))))
    gc.collect()
    loaded = device_bytes()

    arrange(decoders)
    assert device_bytes() == loaded
    assert decoders.borrow(lambda _: device_bytes()) == loaded
    arrange(decoders)
    kept = [decoders[adapter] for adapter in decoders]
    arrange(decoders)
    assert device_bytes() == loaded
    assert contents(dict(zip(decoders, kept, strict=True))) == contents(adapters(count))


@pytest.mark.parametrize(
    ("count", "owner", "step"),
    [
        (1, weights, "_merged"),
        (1, weights, "_join"),
        (1, weights, "_split"),
        (2, weights, "_transposed"),
        (2, SharedInput, "join"),
        (2, SharedInput, "split"),
    ],
)
@pytest.mark.parametrize("serves_next", [False, True])
def test_an_interrupt_halfway_loses_no_array(transposing, monkeypatch, count, owner, step, serves_next):
    decoders, real, calls = Decoders(adapters(count)), getattr(owner, step), iter(range(1000))

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return real(*arguments)

    def there_and_back():
        arrange(decoders)
        decoders.borrow(len)

    monkeypatch.setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        there_and_back()

    if serves_next:
        for actual, expected in zip(arrange(decoders), arrange(Decoders(adapters(count))), strict=True):
            assert contents(enumerate(actual.blocks)) == contents(enumerate(expected.blocks))
    assert contents(decoders) == contents(adapters(count))


def test_an_interrupt_at_any_call_of_a_borrower_leaves_the_weights_free_for_other_threads():
    """A notebook keeps the interrupt's frames."""
    decoders, kept = Decoders(adapters(0)), []

    def interrupt(calls_left, frame, event, _):
        if event in ("call", "return") and next(calls_left) == 0:
            raise KeyboardInterrupt

    for stop in range(8):
        try:
            sys.setprofile(partial(interrupt, itertools.count(stop, -1)))
            decoders.borrow(lambda _: None)
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.setprofile(None)
        other = threading.Thread(target=decoders.borrow, args=(len,), daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive(), stop
    assert 4 < len(kept) < 8


def test_without_merging_an_adapter_stays_apart_even_if_another_caller_had_it_merged():
    decoders = Decoders(adapters(1))
    [merged] = arrange(decoders)
    assert not modules_of(Lora, merged)

    apart = decoders.weights("adapter 0", (0,), arranged=True, merge=False)

    assert modules_of(Lora, apart)
    assert all(module.joined is not None for module in modules_of(SharedInput, apart))


@pytest.mark.thorough
def test_exact_mode_on_the_kernels_is_right_and_keeps_its_bits_when_research_undoes_the_join():
    running, rows = (
        gpu_engine(SHORT, usual=(128,), kernels="interpret", exact=True),
        [row(text(70, 0), picks=((69, 7),))],
    )

    joined = run(running, rows)
    assert all(module.joined is not None for module in modules_of(SharedInput, running.executor.weights(None)))
    running.executor.decoders[None]
    running.forget()
    apart = run(running, rows)

    assert all(module.joined is None for module in modules_of(SharedInput, running.executor.weights(None)))
    assert_right(joined, decoder(SHORT))
    np.testing.assert_array_equal(np.append(apart.hidden, apart.picks), np.append(joined.hidden, joined.picks))
