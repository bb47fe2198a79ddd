import gc

import numpy as np
import pytest

import omnijax
from omnijax import research
from tests.research.samples import LATE, STATE, TEAM, in_default_run, picture, probabilities, request_for
from tests.tiny import TEXT_ONLY, WRITERS, write_chat, write_llama, write_startlux
from tests.tiny.files import edit_json

QUESTIONS = {"late": LATE}


@pytest.fixture(scope="module", params=in_default_run(["llama", "hybrid"], "llama"))
def folder(request, tmp_path_factory):
    folder = {"llama": write_llama, "hybrid": write_chat}[request.param](tmp_path_factory.mktemp(request.param))
    edit_json(folder / "config.json", max_position_embeddings=4096)
    return folder


@pytest.fixture
def model(folder):
    return omnijax.load(folder, cache_mb=0, limits=omnijax.Limits(row_tokens=2048))


def computed(response):
    return response["usage"]["computed_tokens"]


@pytest.mark.costly
def test_a_held_state_is_computed_once_with_no_cache_whatever_comes_between(model):
    expected = model.decide(STATE, QUESTIONS)
    held = research.prefill(model, STATE)

    for other in range(3):
        model.decide(f"{other} " * 300, QUESTIONS)
        response = held.ask(QUESTIONS)
        assert computed(response) == computed(expected) - held.tokens
        np.testing.assert_allclose(probabilities(response), probabilities(expected), atol=1e-5)
    assert held.tokens >= len(model._runner.loaded.family.tokenizer.encode(STATE)) - 1


def test_a_state_is_let_go_when_its_last_holder_is(model):
    whole = computed(model.decide(STATE, QUESTIONS))
    with research.prefill(model, STATE) as first:
        before = model._runner.counters()["computed_tokens"]
        second = research.prefill(model, STATE)
        assert model._runner.counters()["computed_tokens"] == before
    assert computed(second.ask(QUESTIONS)) == whole - second.tokens

    del second
    gc.collect()
    model.decide("Another.", QUESTIONS)

    assert model._runner.counters()["cache_bytes"] == 0
    with pytest.raises(omnijax.OmnijaxError, match="released"):
        first.ask(QUESTIONS)


def test_held_states_never_squeeze_each_other_out(model):
    held = []
    with pytest.raises(omnijax.InferenceError, match="release one, or raise cache_mb"):
        held.extend(research.prefill(model, f"{n} " * 300) for n in range(100))

    assert len(held) > 2
    assert len({computed(one.ask(QUESTIONS)) for one in held}) == 1
    assert computed(held[0].ask(QUESTIONS)) < held[0].tokens


@pytest.mark.slow
def test_a_request_that_held_states_leave_no_room_for_is_refused_and_loses_nothing(folder):
    model = omnijax.load(folder, cache_mb=0, limits=omnijax.Limits(row_tokens=4096))
    held = [research.prefill(model, f"{n} " * 1250) for n in range(2)]

    with pytest.raises(omnijax.InferenceError, match="release one"):
        model.decide("7 " * 1900, QUESTIONS)
    assert computed(held[0].ask(QUESTIONS)) < 200
    held.pop().release()
    assert computed(model.decide("7 " * 1900, QUESTIONS)) > 3800


def test_a_held_state_outlives_an_interrupt_and_a_change_to_the_callers_copy(model, monkeypatch):
    state = {"text": STATE}
    held = research.prefill(model, state)
    expected = held.ask(QUESTIONS)
    state["text"] = "Something else."

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(model._runner.engine.executor, "launch", interrupt)
        held.ask({"team": TEAM})

    assert held.ask(QUESTIONS) == expected


def test_a_model_that_cannot_share_a_state_says_so(tmp_path, caplog):
    held = research.prefill(omnijax.load(write_startlux(tmp_path)), STATE)

    assert held.tokens == 0
    assert "cannot compute this state apart from its questions" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("family", [name for name in WRITERS if name != "startlux"])
def test_every_family_that_shares_a_state_holds_it(family, exact, tmp_path):
    model = omnijax.load(WRITERS[family](tmp_path), cache_mb=0, exact=exact)
    state, questions = 3 * STATE, request_for(family)["questions"]
    images = None if family in TEXT_ONLY else [picture()]
    expected = model.decide(state, questions, images=images)

    held = research.prefill(model, state, images=images)
    response = held.ask(questions)

    assert held.tokens > 0
    assert computed(response) == computed(expected) - held.tokens
    np.testing.assert_allclose(probabilities(response), probabilities(expected), rtol=0, atol=0 if exact else 1e-4)
