import functools

import pytest

from tests.families.asking import load
from tests.tiny import WRITERS


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Each family's tiny checkpoint, written once. Do not change its files."""
    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return functools.cache(lambda name: load(tiny_folder(name)))
