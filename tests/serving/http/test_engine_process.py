"""The server with its engine in a process of its own. A test holds that process still with SIGSTOP."""

import gzip
import json
import os
import pickle
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat

import jax
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

from omnijax.decider import Decider
from omnijax.errors import CheckpointError
from omnijax.limits import Limits
from omnijax.runner import Runner
from omnijax.settings import Settings
from serving.bench.timing import answer_difference
from serving.http import child, spinning
from serving.http.app import create_app
from serving.http.catalogue import Catalogue
from serving.http.channel import Order, Unframer, frame
from serving.http.options import ServerOptions
from serving.http.raw import TEXT_BYTES
from serving.http.remote import SMALL_JOB_ROWS, RemoteScheduler
from tests.families.asking import data_url, jpeg_url, noise
from tests.serving.hosting import QUESTIONS, ROUTE, body, connect, hosted, served, wait_until
from tests.tiny import WRITERS, write_llama, write_startlux
from tests.tiny.files import edit_tensors
from tests.tiny.tokenizer import TOKENS

APART = ServerOptions(engine_process=True, warm_tokens=1)
AS_ON_A_GPU = [
    sys.executable,
    "-c",
    "from serving.cli import main, serve; serve.may_use_a_gpu = lambda: True; main.main()",
]
SPINNING_ENGINE = (
    sys.executable,
    "-c",
    "from serving.http import engine_process, spinning; spinning.LEAST_CORES = 1; engine_process.main()",
)
POISON = "~"
IDLE_OR_BUSY = pytest.mark.parametrize("state", ["idle", "busy", "taking its turn"])
WIDE = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(map(str, range(30)))}
REFUND = {"refund": QUESTIONS["refund"]}
REQUESTS = {
    "text": body(),
    "image": body("See.", images=[data_url(noise())], questions=REFUND),
    "jpeg": body("See.", images=[jpeg_url(noise())], questions=REFUND),
    "two rounds": body(questions={"wide": WIDE}),
    "many rows": body(questions={str(n): {"type": "noul", "instructions": f"{n}?"} for n in range(SMALL_JOB_ROWS + 1)}),
}


@pytest.fixture(scope="module", autouse=True)
def platforms():
    """Such a server keeps its own process off the GPU, which must not reach the other tests."""
    jax.devices()
    before = jax.config.values["jax_platforms"]
    yield
    jax.config.update("jax_platforms", before)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """This family sees images, and takes two rounds over a wide choice. One token's embedding is NaN."""
    folder = write_startlux(tmp_path_factory.mktemp("startlux"), attention="causal")
    name = "model.language_model.embed_tokens.weight"
    (shard,) = (path for path in folder.glob("*.safetensors") if name in load_file(path))
    table = load_file(shard)[name]
    table[TOKENS.index(POISON)] = np.nan
    edit_tensors(shard, {name: table})
    return Settings(folder, dtype="float32", cache_mb=16)


@pytest.fixture(scope="module")
def apart(settings):
    """A client of one server, and its engine's process. Both spin, however few the cores are."""
    with pytest.MonkeyPatch.context() as patched, ExitStack() as server:
        patched.setattr(spinning, "LEAST_CORES", 1)
        patched.setattr(child, "COMMAND", SPINNING_ENGINE)
        client = server.enter_context(hosted(app := create_app(settings, APART, wait=True)))
        patched.undo()
        yield client, psutil.Process(app.state.service.scheduler.engine_pid)


@pytest.fixture(scope="module")
def runner(settings):
    return Runner.open(settings)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextmanager
def held(engine):
    engine.suspend()
    try:
        wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        engine.resume()


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for_queue(client, requests):
    wait_until(lambda: metrics(client)["omnijax_queue_requests"] == requests)


@contextmanager
def engine_that_is(state, client, engine, pool):
    """Hold the engine, and give the requests that it has.

    An idle engine prepares the next request itself. A busy one gets only its job, unless it is taking its turn.
    """
    with held(engine), pytest.MonkeyPatch.context() as patched:
        patched.setattr(RemoteScheduler, "_engine_s_turn", property(lambda _: repeat(state != "busy")), raising=False)
        before = [pool.submit(client.post, ROUTE, json=body(questions=REFUND)) for _ in range(state != "idle")]
        wait_for_queue(client, len(before))
        yield before
    assert all(response.result(120).status_code == 200 for response in before)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@IDLE_OR_BUSY
@pytest.mark.parametrize("name", REQUESTS)
@pytest.mark.costly
def test_a_request_gets_the_answer_of_an_engine_in_this_process(apart, runner, pool, name, state):
    (client, engine), request = apart, REQUESTS[name]

    with engine_that_is(state, client, engine, pool) as queued:
        sent = pool.submit(client.post, ROUTE, json=request)
        wait_for_queue(client, len(queued) + 1)

    response, expected = sent.result(120).raise_for_status().json(), runner.decide(request)
    assert engine.pid != os.getpid()
    assert list(response["answers"]) == list(expected["answers"])
    assert answer_difference(response, expected) < 1e-5
    assert response["usage"]["input_tokens"] == expected["usage"]["input_tokens"]


@pytest.mark.slow
def test_a_row_head_s_scores_come_back_from_the_engine_s_process(tiny_folder):
    """With a JPEG, the server prepares the request, and so it is the job that crosses."""
    settings = Settings(tiny_folder("clef"), dtype="float32")
    with hosted(create_app(settings, APART, wait=True)) as client:
        response = client.post(ROUTE, json=REQUESTS["jpeg"], timeout=300).raise_for_status().json()

    assert answer_difference(response, Runner.open(settings).decide(REQUESTS["jpeg"])) < 1e-5


@IDLE_OR_BUSY
def test_a_result_that_is_not_finite_fails_its_own_request_alone(apart, pool, state):
    client, sent = apart[0], []
    with engine_that_is(state, *apart, pool) as queued:
        for text in (POISON, "Fine."):
            sent.append(pool.submit(client.post, ROUTE, json=body(text, questions=REFUND)))
            wait_for_queue(client, len(queued) + len(sent))
    failed, fine = (response.result(120) for response in sent)

    assert (failed.status_code, fine.status_code) == (500, 200)
    assert failed.json()["detail"]["error_type"] == "inference_error"
    assert "not finite" in failed.json()["detail"]["message"]


def test_the_engine_s_process_goes_back_to_sleep_after_a_lone_request(apart):
    client, engine = apart

    client.post(ROUTE, json=body(questions=REFUND)).raise_for_status()

    wait_until(lambda: engine.status() == psutil.STATUS_SLEEPING)
    assert client.post(ROUTE, json=body("Awake again.", questions=REFUND)).status_code == 200


def test_a_bad_request_that_the_engine_s_process_sees_first_is_refused_with_its_path(apart):
    refused = apart[0].post(ROUTE, json=body(questions={"q": {"type": "choice"}}))

    assert refused.status_code == 422
    assert refused.json()["detail"][0]["loc"][:3] == ["body", "questions", "q"]


@pytest.mark.parametrize(
    ("fields", "small_heads", "prepared_here"),
    [({}, True, 2), ({}, False, 4), ({"images": [data_url(noise(8, 8))]}, True, 4)],
    ids=["text", "large head", "png"],
)
def test_beside_another_request_only_every_other_short_text_goes_to_the_engine_whole(
    apart, pool, monkeypatch, fields, small_heads, prepared_here
):
    client, begun, released, parsed, parse = apart[0], threading.Event(), threading.Event(), [], Catalogue.parse

    def watched(catalogue, fields, attachments):
        parsed.append(fields["state"][:5])
        if fields["state"].startswith("Long."):
            begun.set()
            assert released.wait(120)
        return parse(catalogue, fields, attachments)

    monkeypatch.setattr(Catalogue, "parse", watched)
    monkeypatch.setattr(Catalogue, "heads_run_on_host", property(lambda _: small_heads))
    request = body("Short", questions=REFUND, **fields)
    alone = client.post(ROUTE, json=request)
    padded = json.dumps(body("Long.", questions=REFUND)) + " " * TEXT_BYTES
    other = pool.submit(client.post, ROUTE, content=padded)
    assert begun.wait(120)
    beside = [client.post(ROUTE, json=request) for _ in range(4)]
    released.set()

    assert other.result(120).status_code == 200
    assert parsed == ["Long.", *["Short"] * prepared_here]
    for response in beside:
        assert answer_difference(response.json(), alone.json()) < 1e-5


@pytest.mark.parametrize(
    ("sent", "steps"),
    [
        ({"json": REQUESTS["image"]}, ["begin"]),
        ({"json": REQUESTS["jpeg"]}, ["begin", "end"]),
        ({"content": json.dumps(body()) + " " * TEXT_BYTES}, ["end"]),
        ({"content": gzip.compress(json.dumps(body()).encode()), "headers": {"content-encoding": "gzip"}}, ["end"]),
    ],
    ids=["taken whole", "declined", "long", "compressed"],
)
def test_the_front_stops_spinning_whenever_it_prepares_a_request_itself(apart, monkeypatch, sent, steps):
    seen = []
    for step in ("begin", "end"):
        monkeypatch.setattr(spinning.Spinner, step, lambda _, step=step: seen.append(step))

    apart[0].post(ROUTE, **sent).raise_for_status()

    assert seen == steps


def test_a_damaged_png_that_the_engine_s_process_sees_first_is_refused_with_its_path(apart):
    refused = apart[0].post(ROUTE, json=body(images=[data_url(noise())[:2022]], questions=REFUND))

    assert refused.status_code == 422
    assert refused.json()["detail"][0]["loc"] == ["body", "images", 0]
    assert "cut short" in refused.json()["detail"][0]["msg"]


def test_the_metrics_count_the_engine_s_work_and_a_state_is_cached_for_its_own_key(apart):
    client, request = apart[0], body("A state that no other test sends. " * 3, questions=REFUND)
    before = metrics(client)

    cold, warm, stranger = (
        client.post(ROUTE, json=request, headers={"authorization": f"Bearer {key}"}).json()["usage"]["computed_tokens"]
        for key in ("first", "first", "second")
    )

    after = metrics(client)
    assert stranger == cold > 2 * warm
    assert after["omnijax_computed_tokens_total"] - before["omnijax_computed_tokens_total"] == cold + warm + stranger
    assert after["omnijax_cache_bytes"] > 0
    assert after["omnijax_engine_process_start_time_seconds"] > after["process_start_time_seconds"]


@IDLE_OR_BUSY
def test_the_request_of_a_client_that_left_is_never_run(apart, pool, state):
    client = apart[0]
    data, before = json.dumps(body("Never read. " * 50)).encode(), metrics(client)["omnijax_computed_tokens_total"]

    with engine_that_is(state, *apart, pool) as queued:
        with socket.create_connection((client.base_url.host, client.base_url.port), timeout=20) as connection:
            connection.sendall(f"POST {ROUTE} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n".encode())
            connection.sendall(data)
            wait_for_queue(client, len(queued) + 1)
        wait_for_queue(client, len(queued))
    others = [*(sent.result() for sent in queued), client.post(ROUTE, json=body("The next one.", questions=REFUND))]

    computed = sum(response.json()["usage"]["computed_tokens"] for response in others)
    assert metrics(client)["omnijax_computed_tokens_total"] == before + computed


@pytest.mark.thorough
def test_the_death_of_the_engine_s_process_leaves_nobody_waiting_and_turns_the_probes_false(llama, pool):
    app = create_app(Settings(llama, dtype="float32", cache_mb=16), APART, wait=True)
    with hosted(app) as client:
        engine = psutil.Process(app.state.service.scheduler.engine_pid)
        with held(engine):
            waiting = pool.submit(client.post, ROUTE, json=body())
            wait_for_queue(client, 1)
            engine.kill()

        for response in (waiting.result(20), client.post(ROUTE, json=body())):
            assert (response.status_code, response.json()["detail"]["error_type"]) == (503, "engine_dead")
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "dead")
        assert client.get("/ready").status_code == 503
        assert metrics(client)["omnijax_ready"] == 0


@pytest.mark.thorough
def test_a_model_that_cannot_load_names_its_cause(tmp_path):
    app = create_app(Settings(tmp_path), APART)

    with hosted(app) as client:
        error = app.state.service.scheduler.started.exception(120)

        assert isinstance(error, CheckpointError)
        assert str(error).startswith(str(tmp_path))
        assert client.get("/health").status_code == 503


@contextmanager
def served_apart(folder, model):
    flags = ("--model", model, "--dtype=float32", "--cache-mb=16", "--warm-tokens=1")
    with served(folder, *flags, command=AS_ON_A_GPU) as server:
        yield server, psutil.Process(server.log("ready")[0]["engine_pid"])


@pytest.mark.thorough
def test_a_signal_to_both_processes_lets_accepted_requests_end_and_then_ends_both(llama, tmp_path, pool):
    with served_apart(tmp_path, llama) as (server, engine), connect(server.url) as client:
        with held(engine):
            accepted = [pool.submit(client.post, ROUTE, json=body(f"Order {number}.")) for number in range(3)]
            wait_for_queue(client, 3)
            for process in (engine, server.process):
                process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.log("draining"))

        assert [response.result(120).status_code for response in accepted] == [200] * 3
        assert server.process.wait(30) == 0
        assert has_ended(engine)
        assert '"error"' not in server.log_path.read_text()


@pytest.mark.thorough
def test_the_engine_s_process_does_not_outlive_a_server_that_is_killed(llama, tmp_path):
    with served_apart(tmp_path, llama) as (server, engine):
        server.process.kill()

        wait_until(lambda: has_ended(engine))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.costly
def test_every_family_s_decider_and_jobs_survive_pickling(tiny_model, name):
    loaded = tiny_model(name)
    questions = {key: one for key, one in QUESTIONS.items() if one["type"] in loaded.family.dialect.question_types}
    request = body(questions=questions, images=[data_url(noise())] * loaded.family.dialect.sees_images)

    def answer(decider):
        """Give the response to made-up reads, and the rows as the engine's process would get them."""
        decision, rng = decider.prepare(request), np.random.default_rng(0)
        job = decision.work[1]
        (order,) = Unframer().feed(b"".join(frame(Order(0, job))))
        job.hidden[:], job.picks[:] = rng.standard_normal(job.hidden.shape), -rng.random(job.picks.shape)
        job.scores[:] = rng.standard_normal(job.scores.shape)
        decider.end_round(decision)
        return decision.result(), [task.keys for task in order.job.waiting]

    original = Decider(loaded, Limits(), (), cut_step=1)
    copy = pickle.loads(pickle.dumps(original))
    copy.rehearse()

    assert answer(copy) == answer(original)


@pytest.mark.parametrize("piece", [1, 7, 8, 9, 1000])
def test_messages_come_out_whole_however_the_stream_is_cut(piece):
    messages = [Order(number, None) for number in (0, 300, 2**40)]
    stream, unframer = b"".join(piece for message in messages for piece in frame(message)), Unframer()

    pieces = [stream[start : start + piece] for start in range(0, len(stream), piece)]

    assert [message for data in pieces for message in unframer.feed(data)] == messages


@pytest.mark.parametrize("piece", [5, 2**16, 2**20])
def test_large_pixels_travel_uncopied_and_outlast_the_messages_after_them(piece):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 160, 160, 3), np.uint8)
    sent, unframer = [*frame((pixels[0], pixels[1], pixels[0, :2])), *frame(("after",)) * 3], Unframer()
    stream = b"".join(sent)

    first, *others = (one for at in range(0, len(stream), piece) for one in unframer.feed(stream[at : at + piece]))

    assert [np.shares_memory(np.frombuffer(one, np.uint8), pixels) for one in sent[:3]] == [False, True, True]
    assert others == [("after",)] * 3
    for actual, expected in zip(first, (*pixels, pixels[0, :2]), strict=True):
        np.testing.assert_array_equal(actual, expected)
