"""On a cluster of one machine, which the tests start on loopback and stop again."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import omnijax
from tests.research.scoring.fakes import read_lines, write_requests
from tests.serving.hosting import OMNIJAX, QUESTIONS, ROUTE, body, connect, wait_until
from tests.tiny import write_llama

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

HEAD = """
import sys, ray
size = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**27}
context = ray.init("local", include_dashboard=False, _temp_dir=sys.argv[1], **size)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
PROXY = """
import sys, ray
from ray import serve
ray.init(sys.argv[1], log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
print("started", flush=True)
sys.stdin.read()
serve.shutdown()
"""


@dataclass
class Cluster:
    address: str
    environment: dict
    head: psutil.Process

    def listening_on(self):
        hosts = set()
        for process in self.head.children(recursive=True):
            with suppress(psutil.Error):
                hosts |= {link.laddr.ip for link in process.net_connections("tcp") if link.status == "LISTEN"}
        return hosts

    def model_workers(self):
        workers = []
        for process in self.head.children(recursive=True):
            with suppress(psutil.Error):
                workers += [process] if "ModelWorker" in " ".join(process.cmdline()) else []
        return workers


@contextmanager
def script(text, *arguments, environment):
    """Gives its process and its first line of output. It ends when its input does, and its children with it."""
    command = [sys.executable, "-c", text, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:
        process = psutil.Process(child.pid)
        try:
            line = child.stdout.readline().strip()
            assert line, "it ended before it was ready"
            yield process, line
        finally:
            family = [process, *process.children(recursive=True)]
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=60)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short: Ray puts sockets in it
        # Without this file, Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
        environment = {name: value for name, value in os.environ.items() if name != "OMNIJAX_API_KEY"} | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray to loopback
        }
        with script(HEAD, home, environment=environment) as (head, address):
            assert address.startswith("127.0.0.1:")
            yield Cluster(address, environment, head)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def test_killing_a_worker_during_a_batch_loses_and_doubles_no_row(cluster, model, tmp_path):
    count, output = 600, tmp_path / "out.jsonl"
    path = write_requests(tmp_path / "in.jsonl", count)
    path.write_text(path.read_text() + "bad line\n")
    command = [
        *OMNIJAX,
        "score",
        path.name,
        "-o",
        output,
        "--model",
        model,
        "--ray",
        cluster.address,
        "--ray-workers=2",
    ]

    with subprocess.Popen(command, env=cluster.environment, cwd=tmp_path) as process:
        try:
            wait_until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size), 300)
            workers = cluster.model_workers()
            assert len(workers) == 2
            assert cluster.listening_on() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
            next(worker for worker in workers if ".submit" in " ".join(worker.cmdline())).kill()  # one that is at work
            assert output.read_text().count("\n") < count
            assert process.wait(300) == 3
        finally:
            process.kill()

    *results, bad = read_lines(output)
    assert [result["id"] for result in results] == [f"r{n}" for n in range(count)]
    assert bad["error"]["line"] == count + 1
    expected = omnijax.load(model).decide_many(body(f"Parcel {n} is late.") for n in range(count))
    found = [result["response"]["answers"]["refund"]["noul"] for result in results]
    np.testing.assert_allclose(found, [response["answers"]["refund"]["noul"] for response in expected], atol=1e-5)


def test_a_cluster_takes_up_a_local_run_and_its_errors_are_plain(cluster, model, tmp_path):
    path, output = write_requests(tmp_path / "in.jsonl", 5), tmp_path / "out.jsonl"

    def score(*flags):
        command = [*OMNIJAX, "score", path, "-o", output, *flags]
        return subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=300).stderr

    assert "room for 2 copies" in score("--model", model, "--ray", cluster.address, "--ray-workers=3")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot join" in score("--model", model, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    refusal = score("--model", tmp_path / "absent", "--ray", cluster.address)
    assert "neither a folder" in refusal
    assert "Traceback" not in refusal
    score("--model", model)
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:2]))

    assert "5 results (2 from an earlier run)" in score("--model", model, "--ray", cluster.address)
    assert [result["id"] for result in read_lines(output)] == [f"r{n}" for n in range(5)]


def test_equal_states_reach_the_replica_that_has_them_cached(cluster, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    deploy = [Path(sys.executable).with_name("serve"), "run", "--address", cluster.address, "--non-blocking"]
    deploy += ["serving.ray_serve:build", f"model={model}", "replicas=2", "warm_tokens=32", "max_body_bytes=20000"]
    states = [f"Ticket {n}. " + "The parcel has not come. " * 6 for n in range(16)]

    with (
        script(PROXY, cluster.address, port, environment=cluster.environment),
        connect(f"http://127.0.0.1:{port}") as client,
    ):
        subprocess.run(deploy, env=cluster.environment | {"OMNIJAX_API_KEY": "secret"}, check=True, timeout=300)
        assert client.post(ROUTE, json=body()).status_code == 401
        client.headers["authorization"] = "Bearer secret"
        first = [client.post(ROUTE, json=body(state)) for state in states]
        other = {"late": {"type": "noul", "instructions": "Late?"}}
        again = [client.post(ROUTE, json={"questions": other, "state": state}) for state in states]
        invalid, large = client.post(ROUTE, content=b"{"), client.post(ROUTE, json=body("x" * 30_000))
        pages = {path: client.get(path) for path in ("/", "/playground/main.js", "/ready", "/v1/models", "/absent")}

    replicas = [reply.headers["x-omnijax-replica"] for reply in first]
    assert len(set(replicas)) == 2
    assert [reply.headers["x-omnijax-replica"] for reply in again] == replicas
    for usage in (reply.json()["usage"] for reply in again):
        assert usage["computed_tokens"] < usage["input_tokens"] / 2
    expected = omnijax.load(model).decide(states[0], QUESTIONS)["answers"]["refund"]
    assert first[0].json()["answers"]["refund"] == pytest.approx(expected, abs=1e-5)
    assert (invalid.status_code, large.status_code) == (422, 413)
    assert all(reply.headers["x-typesafe-request-id"] for reply in (first[0], invalid, large))
    assert [reply.status_code for reply in pages.values()] == [200, 200, 200, 200, 404]
    assert pages["/"].headers["content-type"].startswith("text/html")


def test_a_state_is_known_by_its_content_not_by_its_placeholders():
    pytest.importorskip("ray")
    from serving.ray_serve import state_digest

    def digest(placeholder, data, indent=None):
        request = body(f"See {placeholder}", assets={placeholder: {"data_base64": data}})
        return state_digest(json.dumps(request, indent=indent).encode(), {}, omnijax.Limits())

    assert digest("<image:1>", "AAAA") == digest("<image:2>", "AAAA", indent=2) != digest("<image:1>", "BBBB")
