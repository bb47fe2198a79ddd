import jax
import pytest


@pytest.fixture(params=["xla", "interpret", "pallas"])
def kernels(request):
    """Every implementation in turn."""
    if request.param == "pallas" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    return request.param


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:The Pallas Triton backend is deprecated:DeprecationWarning")
