import gc
import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from PIL import Image

from omnijax.decision import Decision
from omnijax.errors import OmnijaxError
from omnijax.settings import Settings
from serving.bench import loopback, results
from serving.bench.contenders import Reply, ask_in_process, contenders, open_runner
from serving.bench.loopback import ask_over_http, connected, serving
from serving.bench.plot import draw
from serving.bench.requests import read_lengths, request
from serving.bench.results import IN_PROCESS, PACKING, ROW_BY_ROW, SHARING, BenchResult, Timing, Workload
from serving.bench.run import states_for
from serving.bench.timing import Schedule, answer_difference, time_case
from serving.cli.main import main
from serving.http.interpreter import SWITCH_SECONDS
from tests.serving.fake_runner import FakeRunner

WORKLOAD = Workload("model", "float32", exact=False, questions=4, options=2, clients=1, screenshot=False)
CASE = (IN_PROCESS, 8, False)


def scripted(name, seconds, calls, first=0.25):
    """A contender that takes these times in turn."""
    seconds = iter(seconds)

    def ask(bodies):
        calls.append((name, bodies))
        answers = {key: {"probabilities": {"a": first, "b": 1 - first}} for key in bodies[0]["questions"]}
        response = {"answers": answers, "usage": {"computed_tokens": 10 * len(answers)}}
        return [Reply(next(seconds), response) for _ in bodies]

    return ask


def result(p50=100.0, p95=120.0, baseline=500.0, workload=WORKLOAD):
    times = {SHARING: (p50, p95), ROW_BY_ROW: (baseline, baseline)}
    timings = [Timing(*CASE, name, *pair, list(pair), 10, 0.0) for name, pair in times.items()]
    return BenchResult(results.VERSION, workload, {"device": "cpu"}, 5, 3, timings)


def failure_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["bench", *map(str, arguments)])
    return ended.value.code


def test_contenders_take_turns_on_the_same_new_requests_and_rounds_are_pooled():
    calls = []
    asks = {SHARING: scripted(SHARING, [0.3, 0.1, 0.2], calls), PACKING: scripted(PACKING, [1, 1, 1], calls)}

    sharing, packing = time_case(asks, Schedule(WORKLOAD, 3, 1, None), np.random.default_rng(0), CASE)

    assert [name for name, _ in calls] == [SHARING, PACKING, PACKING, SHARING, SHARING, PACKING]
    assert [bodies for _, bodies in calls[::2]] == [bodies for _, bodies in calls[1::2]]
    assert len({bodies[0]["state"] for _, bodies in calls}) == 3
    assert (sharing.p50_ms, sharing.p95_ms, packing.p50_ms) == pytest.approx((200, 290, 1000))
    assert sharing.line(sharing).endswith(" 200.0")


def test_a_sampled_baseline_is_scaled_and_says_so():
    calls = []
    asks = {name: scripted(name, [0.5], calls) for name in (SHARING, ROW_BY_ROW)}

    sharing, baseline = time_case(asks, Schedule(WORKLOAD, 1, 1, 1), np.random.default_rng(0), CASE)

    assert [len(bodies[0]["questions"]) for _, bodies in calls] == [4, 1]
    assert (sharing.p50_ms, baseline.p50_ms, baseline.computed_tokens) == (500, 2000, 40)
    assert "scaled from 1 of the questions" in baseline.line(sharing)
    assert "scaled" not in sharing.line(sharing)


def test_throughput_is_a_whole_round_s_requests_over_the_time_that_they_took(monkeypatch):
    calls, clock = [], iter([0, 2, 10, 16])
    monkeypatch.setattr("serving.bench.timing.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    schedule = Schedule(msgspec.structs.replace(WORKLOAD, clients=2, throughput=True), 2, 3, None)

    (sharing,) = time_case({SHARING: scripted(SHARING, [1] * 12, calls)}, schedule, np.random.default_rng(0), CASE)

    assert [len(bodies) for _, bodies in calls] == [6, 6]
    assert sharing.requests_per_second == 12 / 8
    assert "1.5 requests/s, 60 tokens/s" in sharing.line(sharing)


@pytest.mark.parametrize(("rate", "worse"), [(91, False), (90, True)])
def test_less_throughput_beyond_the_tolerance_is_a_regression(rate, worse):
    old, new = result(), result()
    for one, value in ((old, 100), (new, rate)):
        one.timings[0] = msgspec.structs.replace(one.timings[0], requests_per_second=value)

    assert bool(results.regressions(old, new, 0.1)) == worse


@pytest.mark.parametrize("content", [b"[90, 400,\n 90]", b"90\r\n400\r\n90\r\n\r\n", b"\xef\xbb\xbf90,400,90"])
def test_a_file_of_lengths_may_be_a_list_or_a_column(tmp_path, content):
    (tmp_path / "lengths").write_bytes(content)

    assert read_lengths(tmp_path / "lengths") == (90, 400, 90)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[]", "holds no"),
        (b"tokens\n5", "has 'tokens'"),
        (b"5\n0", "has '0'"),
        (b"1.5", "has '1.5'"),
        (b"\xff\xfe", "UTF-8"),
    ],
)
def test_a_bad_file_of_lengths_is_refused_before_a_model_loads(tmp_path, content, cause):
    (tmp_path / "lengths").write_bytes(content)

    assert cause in failure_of("--model", tmp_path / "absent", "--lengths-file", tmp_path / "lengths")


def test_requests_from_a_file_of_lengths_have_those_lengths_as_far_as_their_prompts_allow():
    runner = open_runner(Settings(dtype="float32", cache_mb=0), "tiny")
    schedule = Schedule(msgspec.structs.replace(WORKLOAD, questions=1, request_lengths=(90, 400, 1)), 2, 1, None)
    schedule = replace(schedule, states=states_for(runner, schedule))

    bodies = [schedule.body(np.random.default_rng(0), state) for (state,) in schedule.turns(0)]

    lengths = [runner.prepare(body).work[1].distinct_tokens for body in bodies]
    assert lengths == [90, 400, 90 - schedule.states[0] + 1] * 2


def test_no_more_requests_are_under_way_than_there_are_clients():
    under_way, most = [], []
    runner = SimpleNamespace(
        prepare=lambda body: Decision(None, None, outcome=body),
        add=lambda decision: (under_way.append(decision), most.append(len(under_way))),
        step=lambda: [under_way.pop()],
    )
    bodies = [{"number": number} for number in range(5)]

    assert [reply.response for reply in ask_in_process(runner, bodies, clients=2)] == bodies
    assert most == [1, 2, 2, 2, 2]


def test_a_contender_with_other_answers_stops_the_run():
    asks = {SHARING: scripted(SHARING, [1], []), PACKING: scripted(PACKING, [1], [], first=0.251)}

    with pytest.raises(OmnijaxError, match=r"packing alone and sharing disagree by 1\.0e-03"):
        time_case(asks, Schedule(WORKLOAD, 1, 1, None), np.random.default_rng(0), CASE)


@pytest.mark.parametrize(
    ("new", "worse"),
    [(result(109, 131), []), (result(p50=111), ["p50"]), (result(p95=133), ["p95"]), (result(baseline=900), [])],
)
def test_only_sharing_beyond_the_tolerance_is_a_regression(new, worse):
    assert [line.split(": ")[1][:3] for line in results.regressions(result(), new, 0.1)] == worse


def test_results_of_other_work_are_not_compared():
    with pytest.raises(OmnijaxError, match="questions = 4, and this run 5"):
        results.check_comparable(result(), msgspec.structs.replace(WORKLOAD, questions=5), [CASE])
    with pytest.raises(OmnijaxError, match="none of these"):
        results.check_comparable(result(), WORKLOAD, [(IN_PROCESS, 9, False)])


def test_a_result_is_read_back_and_drawn(tmp_path):
    result().save(tmp_path / "result.json")
    draw(result(workload=msgspec.structs.replace(WORKLOAD, model=r"$\odd$")), tmp_path / "plot.png")

    assert BenchResult.load(tmp_path / "result.json") == result()
    assert Image.open(tmp_path / "plot.png").format == "PNG"


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "not a result"), ("[]", "not a result"), ('{"version": 3}', "has version 3")]
)
def test_a_bad_earlier_result_is_refused_before_a_model_loads(tmp_path, content, cause):
    (tmp_path / "old.json").write_text(content)

    assert cause in failure_of("--model", tmp_path / "absent", "--compare", tmp_path / "old.json")


def test_flags_that_cannot_work_are_refused_before_a_model_loads(tmp_path):
    result().save(old := tmp_path / "old.json")
    absent = ("--model", tmp_path / "absent")

    assert "leave out --model" in failure_of(*absent, "--random-weights", "tiny")
    assert "leave out --no-reuse" in failure_of(*absent, "--no-reuse")
    assert "must end in" in failure_of(*absent, "--plot", tmp_path / "plot.txt")
    assert "also an input" in failure_of(*absent, "--compare", old, "-o", old)


def test_the_loopback_server_answers_each_client_and_then_stops():
    bodies = [request(np.random.default_rng(0), state=4, questions=count) for count in (1, 2, 3)]

    with serving(FakeRunner(), clients=3) as port:
        assert [len(reply.response["answers"]) for reply in ask_over_http(port, bodies)] == [1, 2, 3]
        with pytest.raises(OmnijaxError, match="answered 422"):
            ask_over_http(port, [{"state": "no questions"}])
    with pytest.raises(ConnectionRefusedError):
        ask_over_http(port, bodies)


def test_clients_keep_their_connections_from_turn_to_turn(monkeypatch):
    body, used, post = request(np.random.default_rng(0), state=4, questions=1), set(), loopback.post
    monkeypatch.setattr(loopback, "post", lambda own, body: used.add(own.sock.getsockname()) or post(own, body))

    with serving(FakeRunner(), clients=2) as port, connected(port, 2) as ask:
        assert [len(ask([body] * count)) for count in (1, 2, 5, 1)] == [1, 2, 5, 1]

    assert len(used) == 2


def test_the_interpreter_is_tuned_as_a_real_server_s_only_while_the_loopback_server_runs():
    usual, lasting = sys.getswitchinterval(), []

    def collectable():
        return any(one is lasting for one in gc.get_objects())

    with serving(FakeRunner(), clients=1):
        assert sys.getswitchinterval() == pytest.approx(SWITCH_SECONDS)
        assert not collectable()

    assert sys.getswitchinterval() == pytest.approx(usual)
    assert collectable()


@pytest.mark.costly
def test_the_contenders_differ_in_their_work_and_not_in_their_answers():
    runners = contenders(open_runner(Settings(dtype="float32", cache_mb=0), "tiny"))
    noul = {"type": "noul", "instructions": "late"}
    body = {"state": "parcel", "questions": {"one": noul, "same": noul}}

    responses = {name: ask_in_process(runner, [body])[0].response for name, runner in runners.items()}

    row = responses[SHARING]["usage"]["input_tokens"] // 2
    work = {name: (responses[name]["usage"]["computed_tokens"], runners[name].counters()["packs"]) for name in runners}
    assert work == {SHARING: (row, 1), PACKING: (2 * row, 1), ROW_BY_ROW: (2 * row, 2)}
    assert max(map(partial(answer_difference, responses[SHARING]), responses.values())) < 1e-5


@pytest.mark.slow
def test_the_command_writes_a_result_and_fails_against_a_faster_one(tmp_path):
    new, old = tmp_path / "new.json", tmp_path / "old.json"
    flags = ["--random-weights", "tiny", "--lengths", 16, 100, "--questions", 3, "--clients", 2, "--rounds", 2]

    assert not failure_of(*flags, "-o", new)

    content = json.loads(new.read_text())
    assert len(content["timings"]) == 2 * 3 * 3
    assert {len(timing["pooled_ms"]) for timing in content["timings"]} == {4}
    content["timings"][0]["p50_ms"] = 1e-6
    old.write_text(json.dumps(content))
    assert "in process, state of 16: p50 rose" in failure_of(*flags, "--via", "process", "--compare", old)
