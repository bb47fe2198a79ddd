"""The clock here moves on by a fixed step each time that it is read."""

import asyncio
from itertools import count

import pytest

from serving.http import spinning
from serving.http.spinning import LEAST_CORES, SPIN_SECONDS, Spinner

READINGS = 100
"""A spin lasts for so many readings of the clock."""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    readings = count()
    monkeypatch.setattr(spinning, "perf_counter", lambda: 1 + next(readings) * SPIN_SECONDS / READINGS)
    monkeypatch.setattr(spinning, "usable_cores", lambda: LEAST_CORES)
    return readings


def begun(wanted=True):
    spinner = Spinner(wanted=wanted)
    spinner.begin()
    return spinner


def looks(spinner, ready_after=None):
    seen = []
    spinner.spin_while(lambda: seen.append(1) or len(seen) != ready_after)
    return len(seen)


def test_a_spin_ends_when_there_is_work_and_otherwise_when_its_time_is_up():
    spinner = begun()

    assert looks(spinner, ready_after=3) == 3
    assert 0 < looks(spinner) < READINGS
    assert looks(spinner) == 0


def test_nothing_spins_before_a_lone_request_or_once_another_has_joined_it():
    joined = begun()
    joined.end()

    assert looks(Spinner(wanted=True)) == looks(joined) == 0


def test_nothing_spins_if_that_is_switched_off_or_cores_are_few(monkeypatch):
    assert looks(begun(wanted=False)) == 0
    monkeypatch.setattr(spinning, "usable_cores", lambda: LEAST_CORES - 1)
    assert looks(begun()) == 0


def test_a_loop_turns_for_one_spin_however_many_requests_ask_and_then_rests():
    class Loop(list):
        call_soon = list.append

    loop, spinner = Loop(), begun()
    for _ in range(2):
        spinner.begin()
        spinner.keep_turning(loop)
        spinner.keep_turning(loop)
        assert len(loop) == 1
        for _ in range(READINGS):
            if loop:
                loop.pop()()
        assert not loop


def test_a_turning_loop_still_runs_its_other_work():
    async def answer():
        begun().keep_turning(asyncio.get_running_loop())
        return await asyncio.to_thread(int, "7")

    assert asyncio.run(answer()) == 7
