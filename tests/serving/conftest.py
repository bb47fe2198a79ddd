from contextlib import ExitStack

import pytest

from serving.app import create_app
from serving.options import ServerOptions
from tests.serving.fake_runner import FakeRunner
from tests.serving.hosting import hosted


@pytest.fixture
def runner():
    return FakeRunner()


@pytest.fixture
def start():
    """Starts a server on a runner, and gives a client of it."""
    with ExitStack() as stack:

        def start(runner, *, wait=True, **options):
            client = stack.enter_context(hosted(create_app(runner, ServerOptions(**options), wait=wait)))
            stack.callback(runner.may_run.set)
            return client

        yield start


@pytest.fixture(scope="module")
def client():
    """One server for a module's tests, with small limits."""
    with hosted(create_app(FakeRunner(body_bytes=200_000, images=2, row_tokens=5000), wait=True)) as client:
        yield client
