import jax
import numpy as np
import pytest

from omnijax.engine.execution.reads import FEW_READS, SMALLEST_BRANCHING_PACK, few_or_all
from omnijax.model.numerics import Numerics
from omnijax.model.pack import Pack
from tests.engine.models import HYBRID, decoder


@pytest.mark.parametrize("count", [1, FEW_READS, FEW_READS + 1, SMALLEST_BRANCHING_PACK])
def test_a_gpu_finishes_every_line_that_is_read_however_many_there_are(count):
    rng, model = np.random.default_rng(0), decoder()
    x = rng.standard_normal((SMALLEST_BRANCHING_PACK, HYBRID.width), np.float32)
    pack = Pack(*[None] * 9, reads=rng.permutation(len(x)), read_count=np.array(count))

    hidden = jax.jit(few_or_all, static_argnums=4)(model.layers[-1], model.norm, x, pack, Numerics())

    expected = model.norm(model.layers[-1].feed_forward(x, Numerics()))[pack.reads[:count]]
    np.testing.assert_allclose(hidden[:count], expected, atol=1e-5)
    assert np.asarray(hidden[FEW_READS:]).any() == (count > FEW_READS)
