import functools
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# Kept between runs and shared with the servers that tests start: compiling is most of the suite's time.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# The oracles' products are small, and idle BLAS threads would spin on the other worker's core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--unoptimised", action="store_true", help="skip LLVM's optimisations, and compile much sooner")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: slow, but `.ci/run` runs it")
    # XLA's own passes still run, so fusions and buffers are those that a user gets.
    if config.getoption("unoptimised") and not hasattr(config, "workerinput"):  # Workers inherit the variable.
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        # The older emitters take half as long. XLA aborts at a flag that it does not know.
        flags += ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def pytest_itemcollected(item):
    if item.get_closest_marker("thorough"):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def room_for_programs():
    from omnijax.runtime.compilation import make_room_for_programs  # late: jax reads the variables above once

    make_room_for_programs()


@pytest.fixture(autouse=True, scope="module")
def compiler_at_rest():
    """A compilation that another file's server has left under way would add to this file's counts."""
    from omnijax.engine.execution.compiling import in_background

    in_background(int).result()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Each family's tiny checkpoint, written once. Do not change its files."""
    from tests.tiny import WRITERS

    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    from tests.families.asking import load

    return functools.cache(lambda name: load(tiny_folder(name)))


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A mock hub with no models, and an empty cache."""
    from huggingface_hub import constants

    from tests.mock_hub import MockHub

    monkeypatch.delenv("OMNIJAX_MODEL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub-cache")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("omnijax.checkpoints.hub.PAUSE_SECONDS", 0)
    server = MockHub(monkeypatch)
    yield server
    server.close()
