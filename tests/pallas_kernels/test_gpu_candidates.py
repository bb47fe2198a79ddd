"""Every tile that is tried or chosen on Hopper compiles. Run with `-s` to see the registers and spills."""

import re
from functools import partial

import jax
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels.attention.gpu import attention
from pallas_kernels.delta_rule.gpu import delta_rule
from pallas_kernels.matrix_product.mosaic import multiply
from pallas_kernels.matrix_product.operands import Scaled, Transposed
from pallas_kernels.matrix_product.tiles import mosaic_candidates
from pallas_kernels.tables import PAGE_SIZE
from pallas_kernels.tiles import DeltaTiles, ScanTiles, SolveTiles
from pallas_kernels.tuning.candidates import TUNED_CASES, attention_candidates, scan_candidates, solve_candidates
from tests.pallas_kernels.gpu_compiler import compile_for, mesh_of, needs_compiler
from tests.pallas_kernels.test_gpu_compile import MOST_SPILLED_BYTES, attention_operands, delta_operands, jit

pytestmark = [pytest.mark.slow, needs_compiler]

DELTA, *ATTENTION = TUNED_CASES
USUAL_SCAN = ScanTiles(64, 4, 2)


@pytest.fixture
def compiled(monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def compiled(tiles, function, *operands):
        mosaic = repr(tiles).count("Mosaic")
        if mosaic and jax.__version_info__ < (0, 11, 2):
            pytest.skip("Mosaic needs a newer jax")
        program = compile_for(mesh_of("sm_90"), function, *operands)
        report = "".join(capfd.readouterr())
        spills = [int(spilled) for spilled in re.findall(r"stack frame, (\d+) bytes spill stores", report)]
        print(f"\n{tiles}: registers {re.findall(r'Used (.+) registers', report)}, spilled bytes {spills}")
        assert len(spills) == mosaic
        assert max(spills, default=0) < MOST_SPILLED_BYTES
        assert program.outside_command_buffers() == []
        return program

    return compiled


@pytest.mark.parametrize(
    ("case", "tiles"), [(case, tiles) for case in ATTENTION for tiles in attention_candidates(case, "hopper")], ids=str
)
def test_attention_compiles_and_copies_no_pool(compiled, case, tiles):
    vision = case.dtype == "float16"
    stored = not vision and tiles.keys <= PAGE_SIZE  # Beside pages, a larger tile is not used.
    operands = attention_operands(2048, case.sizes[0], case.dtype, (16, 16 if vision else 4), stored)

    program = compiled(tiles, jit(partial(attention, tiles=tiles, interpret=False)), *operands)

    # Mosaic's kernel reads a copy of the values, in which padding is zero.
    assert program.memory.temp_size_in_bytes < 2 * operands[2].size + 2**21


@pytest.mark.parametrize(
    "tiles",
    [
        *(DeltaTiles(solve, USUAL_SCAN) for solve in solve_candidates(DELTA, "hopper")),
        *(DeltaTiles(SolveTiles(4), scan) for scan in scan_candidates(DELTA, "hopper") if scan != USUAL_SCAN),
    ],
    ids=str,
)
def test_the_delta_rule_compiles_and_keeps_its_pool_in_place(compiled, tiles):
    operands = delta_operands(2048, 64, DELTA.dtype)

    program = compiled(tiles, jit(partial(delta_rule, tiles=tiles, interpret=False), donate_argnums=6), *operands)

    assert program.memory.alias_size_in_bytes == 4 * operands[-1].size
    assert program.memory.temp_size_in_bytes < operands[-1].size


@pytest.mark.parametrize("outputs", [592, 640])
@pytest.mark.parametrize(("narrow", "way"), [(False, "gated"), (False, "onto"), (True, "gated"), (True, "plain")])
@pytest.mark.parametrize("tiles", mosaic_candidates(4096, 4096, gated=False), ids=str)
def test_a_product_compiles_whether_or_not_its_tiles_divide_the_outputs(compiled, tiles, narrow, way, outputs):
    def operand(lines):
        return Scaled(Shape((lines, 512), "int8"), Shape((lines,), "float32"))

    gated, dtype = way == "gated", "float32" if way == "onto" else "bfloat16"
    x = operand(320) if narrow else Shape((320, 512), "bfloat16")
    lines = outputs * (1 + gated)
    weight = operand(lines) if narrow else Transposed(Shape((lines, 512), "bfloat16"))
    onto = Shape((320, outputs), dtype) if way == "onto" else None

    run = jit(partial(multiply, dtype=dtype, gated=gated, tiles=tiles, interpret=False))

    assert compiled(tiles, run, x, [weight], onto).launches("matrix_product") == 1
