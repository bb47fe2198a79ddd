import jax
import pytest

from pallas_kernels import tuned
from pallas_kernels.tiles import (
    DeltaTiles,
    MosaicAttentionTiles,
    MosaicScanTiles,
    MosaicSolveTiles,
    mosaic_takes,
    target_generation,
)

BACK_ENDS = ["xla", "interpret", "pallas"]
MOSAIC = [pytest.param(f"mosaic-{way}", marks=pytest.mark.slow) for way in ("interpret", "pallas")]
MOSAIC_TILES = {
    "attention": MosaicAttentionTiles(threads=2, keys=64, stages=2, take_turns=True),
    "delta rule": DeltaTiles(MosaicSolveTiles(programs=3), MosaicScanTiles(programs=4, stages=2)),
}

# As part of every jitted function's key, this keeps the two back ends' programs apart.
on_mosaic = jax.make_user_context(default_value=False)


def pytest_generate_tests(metafunc):
    """A test that asks for `usual` can run on Mosaic too, since it then takes its shapes from there or from a grid."""
    if "kernels" in metafunc.fixturenames and "kernels" not in [
        mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ]:
        metafunc.parametrize("kernels", BACK_ENDS + MOSAIC * ("usual" in metafunc.fixturenames), indirect=True)


@pytest.fixture
def kernels(request, monkeypatch):
    """Every implementation in turn. Mosaic's is reached as a user's is, through tuned tiles."""
    mosaic, _, way = request.param.rpartition("-")
    if way == "pallas" and (jax.default_backend() != "gpu" or (mosaic and target_generation() != "hopper")):
        pytest.skip("needs a Hopper GPU" if mosaic else "needs a GPU")
    if mosaic and jax.__version_info__ < ((0, 12, 1) if way == "interpret" else (0, 11, 2)):
        pytest.skip("needs a newer jax: run `make test-mosaic`")

    def timed_tiles(operation, sizes, dtype, lines=0):
        if not mosaic_takes(operation, sizes, dtype):
            pytest.skip("Mosaic does not take this shape")
        return MOSAIC_TILES[operation]

    monkeypatch.setattr(tuned, "timed_tiles", timed_tiles if mosaic else lambda *_: None)
    with on_mosaic(bool(mosaic)):
        yield "triton" if request.param == "pallas" else way


@pytest.fixture
def usual(request, kernels):
    """The module's cheapest shape that this back end takes."""
    return request.module.FOR_MOSAIC if on_mosaic.value else request.module.USUAL[0]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:The Pallas Triton backend is deprecated:DeprecationWarning")
