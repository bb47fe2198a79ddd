"""Threads and coroutines share a model, and nothing that one of them does harms another."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import typesafe_sdk as sdk

import omnijax
from omnijax.engine.execution import executor
from tests.families.asking import CHOICE, NOUL, SCORE
from tests.test_api import probabilities
from tests.tiny import write_llama

QUESTIONS = {"late": NOUL}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return omnijax.load(write_llama(tmp_path_factory.mktemp("llama")), dtype="float32", cache_mb=0)


@pytest.fixture
def runner(model):
    yield model._runner
    assert not model._runner.busy


def request(number):
    return {"state": f"order {number}", "questions": QUESTIONS}


def assert_right(model, responses):
    for number, response in enumerate(responses):
        assert probabilities(response) == pytest.approx(probabilities(model.decide(**request(number))), abs=1e-5)


def test_another_thread_is_answered_while_a_source_waits(model, runner):
    waiting, may_go_on = threading.Event(), threading.Event()

    def source():
        yield request(0)
        waiting.set()
        assert may_go_on.wait(60)
        yield request(1)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lambda: list(model.decide_many(source())))
        assert waiting.wait(60)
        quick = model.decide(**request(0))
        may_go_on.set()

    assert_right(model, [quick])
    assert_right(model, slow.result())


def test_a_source_may_itself_ask_the_model(model, runner):
    asked = (model.decide(**request(number)) and request(number) for number in range(3))

    assert_right(model, list(model.decide_many(asked)))


def test_a_thread_is_answered_beside_an_endless_stream(model, runner):
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(lambda: any(done.is_set() for _ in model.decide_many(map(request, count()))))
        responses = [model.decide(**request(number)) for number in range(3)]
        done.set()

    assert endless.result()
    assert_right(model, responses)


def test_a_stream_that_is_collected_in_the_middle_of_a_pack_harms_nothing(model, runner, monkeypatch):
    abandoned = [model.decide_many(map(request, range(500)))]
    abandoned.append(abandoned)
    next(abandoned[0])
    kept, step = [abandoned], runner.engine.step
    del abandoned
    monkeypatch.setattr(runner.engine, "step", lambda: (step(), kept.clear(), gc.collect())[0])

    responses = list(model.decide_many(map(request, range(5))))

    monkeypatch.undo()
    assert_right(model, responses)


@pytest.mark.parametrize(("modules", "stride"), [("omnijax", 7), (("contextlib", executor.__name__), 1)])
def test_an_interrupt_at_any_call_fails_no_other_caller_s_request(model, runner, modules, stride):
    """The other request has entered the engine, as if its thread were waiting, when the interrupt comes.

    A notebook keeps the interrupt's frames for a while, and may let them go in the middle of a later request.
    """
    expected, kept = probabilities(model.decide(**request(0))), []

    def interrupted_at(stop):
        calls = count()

        def interrupt(frame, event, _):
            ours = frame.f_globals["__name__"].startswith(modules)
            if ours and event in ("call", "return") and next(calls) == stop:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            model.decide(**request(1))
        except KeyboardInterrupt as error:
            kept.append(error)
            return True
        finally:
            sys.setprofile(None)
        return next(calls) > stop

    for stop in count(0, stride):
        other = runner.turns.submit(request(0))
        reached = interrupted_at(stop)
        runner.turns.see_through(other)
        later = runner.turns.submit(request(0))
        runner.turns.exclusively(kept.clear)
        runner.turns.see_through(later)
        for ticket in (other, later):
            assert probabilities(ticket.outcome.result()) == pytest.approx(expected, abs=1e-5), stop
        if not reached:
            break
    assert stop > 20 * stride
    assert_right(model, [model.decide(**request(0))])


def test_an_unforeseen_fault_in_one_request_is_that_request_s_error(model, runner, monkeypatch):
    draft = runner.decider.draft
    monkeypatch.setattr(
        runner.decider, "draft", lambda parsed: {}["odd"] if parsed.state == "order 1" else draft(parsed)
    )

    first, failed, last = runner.stream(map(request, (0, 1, 0)))

    assert isinstance(failed, omnijax.InferenceError)
    assert isinstance(failed.__cause__, KeyError)
    assert_right(model, [first])
    assert_right(model, [last])


def test_coroutines_share_packs_and_a_cancelled_or_bad_one_fails_alone(model, runner):
    async def main():
        with runner.turns._lock:
            calls = [asyncio.ensure_future(model.decide_async(**request(number))) for number in range(9)]
            bad = asyncio.ensure_future(model.decide_async("x", {}))
            while len(runner.turns._arrivals) < len(calls):
                await asyncio.sleep(0.001)
            calls.pop().cancel()
        with pytest.raises(omnijax.RequestError, match="at least one question"):
            await bad
        return await asyncio.gather(*calls)

    before = runner.counters()["packs"]
    responses = asyncio.run(main())

    assert runner.counters()["packs"] - before <= 2
    assert_right(model, responses)


def test_the_official_client_s_questions_are_taken_as_they_are(model):
    typed = {
        "a": sdk.Noul(**without_type(NOUL)),
        "b": sdk.Choice(**without_type(CHOICE)),
        "c": sdk.Score(**without_type(SCORE)),
    }

    assert model.decide("Late.", typed) == model.decide("Late.", {"a": NOUL, "b": CHOICE, "c": SCORE})


def without_type(question):
    return {name: value for name, value in question.items() if name != "type"}
