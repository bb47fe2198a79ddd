"""Run the real server on a thread of this process, on a free loopback port, and send it requests."""

import gc
import json
import queue
import socket
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import uvicorn

from omnijax.errors import OmnijaxError
from omnijax.runner import Runner
from serving.bench.contenders import Ask, Reply
from serving.bench.requests import Body
from serving.http.app import create_app
from serving.http.interpreter import tune_interpreter
from serving.http.options import ServerOptions

HOST = "127.0.0.1"
PATIENCE_SECONDS = 3600


@contextmanager
def serving(runner: Runner, *, clients: int, warm_tokens: int | None = None) -> Generator[int]:
    """Give the port. Until the block ends, the runner belongs to the server."""
    options = ServerOptions(max_queue=2 * clients, deadline=PATIENCE_SECONDS, warm_tokens=warm_tokens)
    app = create_app(runner, options, wait=True)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_keep_alive=PATIENCE_SECONDS)
    server = uvicorn.Server(config)
    with socket.create_server((HOST, 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.01)
                if not thread.is_alive():
                    raise OmnijaxError("the benchmark's server did not start")
            with _tuned_as_for_serving():
                yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def _tuned_as_for_serving() -> Generator[None]:
    usual_interval = sys.getswitchinterval()
    tune_interpreter()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual_interval)


def connect(port: int) -> closing[HTTPConnection]:
    connection = HTTPConnection(HOST, port, timeout=PATIENCE_SECONDS)
    connection.connect()
    return closing(connection)


def post(connection: HTTPConnection, body: Body) -> Reply:
    data = json.dumps(body).encode()
    began = time.perf_counter()
    connection.request("POST", "/v1/systemone", data, {"content-type": "application/json"})
    response = connection.getresponse()
    content = response.read()
    seconds = time.perf_counter() - began
    if response.status != 200:
        raise OmnijaxError(f"the server answered {response.status}: {content.decode(errors='replace')}")
    return Reply(seconds, json.loads(content))


@contextmanager
def connected(port: int, clients: int) -> Generator[Ask]:
    """Each client keeps its connection, and sends the next request as soon as it has its answer."""
    idle: queue.SimpleQueue[HTTPConnection] = queue.SimpleQueue()

    def ask(body: Body) -> Reply:
        connection = idle.get()
        try:
            return post(connection, body)
        finally:
            idle.put(connection)

    with ExitStack() as connections, ThreadPoolExecutor(clients) as threads:
        for _ in range(clients):
            idle.put(connections.enter_context(connect(port)))
        yield lambda bodies: list(threads.map(ask, bodies))


def ask_over_http(port: int, bodies: Sequence[Body], clients: int | None = None) -> list[Reply]:
    with connected(port, clients or len(bodies)) as ask:
        return ask(bodies)
