"""A pass's result is played by pinned memory that the test fills, and of which XLA has said nothing yet."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from omnijax.engine.execution.memory import host_view, pinned_sharding
from omnijax.engine.execution.seal import has_arrived, new_stamp, sealed, unsealed

NUMBERS = np.array([1, -0.0, np.nan, np.inf, 1e-45, *np.random.default_rng(0).standard_normal(1000)], np.float32)


class Running:
    def __init__(self, words, platform="gpu"):
        self.device = SimpleNamespace(platform=platform)
        self.pinned = jax.device_put(np.array(words), pinned_sharding(), may_alias=False).block_until_ready()
        self.view = host_view(self.pinned)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned, name)

    def is_ready(self):
        return False

    def __array__(self, *_, **__):
        raise TimeoutError("it waited for XLA")


def test_numbers_that_have_arrived_are_taken_bit_for_bit_and_outlive_their_memory():
    stamp = new_stamp()
    result = Running(jax.jit(sealed)(NUMBERS, stamp))

    assert has_arrived(result, stamp)
    taken = unsealed(result, stamp)
    result.view[:] = 0
    assert taken.tobytes() == NUMBERS.tobytes()


@pytest.mark.parametrize("stale", [slice(None), slice(0, 1), slice(500, 516), slice(-1, None)])
@pytest.mark.parametrize("before", [NUMBERS[::-1], np.zeros_like(NUMBERS)])
def test_a_result_is_waited_for_while_any_part_of_an_earlier_one_is_left(before, stale):
    earlier, stamp = np.asarray(sealed(before, new_stamp())), new_stamp()
    result = Running(sealed(NUMBERS, stamp))
    result.view[stale] = earlier[stale]

    assert not has_arrived(result, stamp)
    with pytest.raises(TimeoutError):
        unsealed(result, stamp)


def test_neither_fresh_memory_nor_the_same_numbers_of_an_earlier_pass_count_as_a_result():
    assert not has_arrived(Running(np.zeros(9, np.int32)), new_stamp())
    assert not has_arrived(Running(sealed(NUMBERS, new_stamp())), new_stamp())


def test_the_memory_of_a_result_on_a_cpu_is_never_asked_for_early():
    result = Running(sealed(NUMBERS, stamp := new_stamp()), platform="cpu")
    result.unsafe_buffer_pointer = lambda: pytest.fail("this could wait for a callback that needs the GIL")

    assert not has_arrived(result, stamp)
    with pytest.raises(TimeoutError):
        unsealed(result, stamp)


def test_a_result_without_memory_is_left_for_the_fetch_to_report():
    def fail():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    result = Running(np.zeros(9, np.int32))
    result.unsafe_buffer_pointer = fail

    assert not has_arrived(result, new_stamp())
