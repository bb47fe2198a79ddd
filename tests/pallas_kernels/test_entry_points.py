import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from pallas_kernels import Pages, chunk_table, gated_delta_rule, masked_attention
from pallas_kernels.tiles import attention_tiles, generation_of, target_generation
from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node, random_forest
from tests.pallas_kernels.test_attention import TOKENS, assert_close, operands, with_prefixes
from tests.pallas_kernels.test_delta_rule import Case
from tests.pallas_kernels.test_gpu_hazards import steps

KERNEL_CALL = "__gpu$xla.gpu.triton"


def naming(device_kind):
    device = jax.sharding.AbstractDevice(device_kind, None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lowered(operation, inputs, platform, kernels):
    with naming("NVIDIA L4"):
        traced = jax.jit(partial(operation, kernels=kernels)).trace(*inputs)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def both_operations():
    case = Case(random_forest(0, TOKENS))
    yield masked_attention, with_prefixes((65, 1))[0], 1
    yield gated_delta_rule, (*case.inputs[:5], case.table, case.inputs[5]), 2


def test_auto_follows_the_platform_that_is_compiled_for():
    for operation, inputs, launches in both_operations():
        for_gpu = lowered(operation, inputs, "cuda", "auto")

        assert for_gpu.count(KERNEL_CALL) == launches
        assert "stablehlo.while" not in for_gpu
        assert KERNEL_CALL not in lowered(operation, inputs, "cpu", "auto")
        assert KERNEL_CALL not in lowered(operation, inputs, "cuda", "xla")


def test_auto_runs_on_xla_where_jax_has_no_triton_back_end(monkeypatch):
    monkeypatch.setitem(sys.modules, "pallas_kernels.triton_ops", None)

    assert KERNEL_CALL not in lowered(masked_attention, with_prefixes((65, 1))[0], "cuda", "auto")


@pytest.mark.parametrize("kernels", ["xla", "pallas"])
def test_no_product_leaves_its_float32_precision_to_the_device(kernels):
    for operation, inputs, _ in both_operations():
        products = list(steps(jax.make_jaxpr(partial(operation, kernels=kernels))(*inputs).jaxpr, "dot_general"))

        assert products
        for step in products:
            narrow = all(operand.aval.dtype in (jnp.bfloat16, jnp.float16) for operand in step.invars)
            assert narrow or step.params["precision"] == (lax.Precision.HIGHEST,) * 2
            assert step.outvars[0].aval.dtype == jnp.float32


@pytest.mark.parametrize(
    ("device_kind", "generation"),
    [
        ("NVIDIA A100-SXM4-80GB", "ampere"),
        ("NVIDIA H100 80GB HBM3", "hopper"),
        ("NVIDIA GH200 480GB", "hopper"),
        ("NVIDIA GeForce RTX 4090", "ada"),
        ("NVIDIA A10G", "ada"),
        ("NVIDIA RTX A1000", "ada"),
        ("NVIDIA RTX A3000 Laptop GPU", "ada"),
        ("A GPU of the future", "ada"),
    ],
)
def test_only_a_known_gpu_gets_the_larger_tiles(device_kind, generation):
    with naming(device_kind):
        assert target_generation() == generation_of(device_kind) == generation
    for element_bytes in (2, 4):
        for size in range(8, 257, 8):
            tiles = attention_tiles(generation, element_bytes, size)
            assert 64 % tiles.queries == 64 % tiles.keys == 0


def test_operands_that_do_not_fit_together_are_refused_by_name():
    query, key, value, ranges, pages = with_prefixes((65, 1))[0]
    case = Case(random_forest(0, TOKENS))

    with pytest.raises(ValueError, match="3 query heads cannot share 2"):
        masked_attention(query[:, :3], key, value, ranges)
    with pytest.raises((ValueError, TypeError), match="value"):
        masked_attention(query, key, value[1:], ranges)
    with pytest.raises((ValueError, TypeError), match="values"):
        masked_attention(query, key, value, ranges, Pages(pages.keys, pages.values[:, :32], pages.table))
    with pytest.raises((ValueError, TypeError), match="states"):
        gated_delta_rule(*case.inputs[:5], case.table, case.inputs[5][:, 1:])
    with pytest.raises((ValueError, TypeError), match="cuda"):
        masked_attention(query, key, value, ranges, kernels="cuda")


def test_sizes_beyond_the_kernels_run_on_xla_or_are_refused():
    forest = Forest([Node(9)], 9)
    inputs = (*operands(forest, size=320), forest.ranges())
    case = Case(forest)

    assert KERNEL_CALL not in lowered(masked_attention, inputs, "cuda", "auto")
    with pytest.raises(ValueError, match="the head size is 320"):
        masked_attention(*inputs, kernels="pallas")
    with pytest.raises(ValueError, match="the chunk size is 128"):
        gated_delta_rule(*case.inputs[:5], chunk_table([], chunk_size=128), case.inputs[5], kernels="pallas")


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "interpret"])
def test_both_operations_work_with_64_bit_types_enabled_and_under_vmap(kernels):
    forest = random_forest(0, TOKENS)
    batch = [operands(forest, seed=seed) for seed in range(2)]
    attend = partial(masked_attention, ranges=forest.ranges(), kernels=kernels)

    for actual, inputs in zip(jax.vmap(attend)(*map(np.stack, zip(*batch, strict=True))), batch, strict=True):
        assert_close(actual, oracle.attention(*inputs, forest.sees()))
    with jax.enable_x64():
        assert_close(attend(*batch[0]), oracle.attention(*batch[0], forest.sees()))
        Case(forest).check(kernels)


def check_sharded_over_heads(kernels):
    mesh, heads, pool = (
        jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType.Auto,)),
        P(None, "heads"),
        P(None, None, "heads"),
    )

    def sharded(operation, specs):
        operation = partial(operation, kernels=kernels)
        return jax.jit(jax.shard_map(operation, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False))

    inputs, expected = with_prefixes((129, 64))
    assert_close(sharded(masked_attention, (heads, heads, heads, P(), Pages(pool, pool, P())))(*inputs), expected)
    scan = sharded(gated_delta_rule, (*[heads] * 5, P(), heads))
    Case(random_forest(0, TOKENS)).check(kernels, lambda *inputs, kernels: scan(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "interpret"])
def test_heads_may_be_split_over_devices(kernels, request, monkeypatch):
    # jax fixes its number of devices when it starts.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    code = f"from tests.pallas_kernels.test_entry_points import *; check_sharded_over_heads({kernels!r})"

    child = subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, capture_output=True, text=True)

    assert child.returncode == 0, child.stderr
