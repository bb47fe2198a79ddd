"""Compiling is the test of shared memory: XLA refuses a kernel that needs more than its target has.

Run with `-s` to see the figures of docs/kernels.md.
"""

from functools import partial
from itertools import product

import jax
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape

from omnijax.engine.execution.compiling import COMPILER_OPTIONS
from pallas_kernels import KeyRanges, Pages, PageTable, chunk_table, gated_delta_rule, masked_attention
from pallas_kernels.check.cases import SUPPORTED_MODELS, Case
from pallas_kernels.check.trial import trial_of
from pallas_kernels.experts.api import routed_mlp
from pallas_kernels.short_conv.api import short_conv
from pallas_kernels.short_conv.operands import Heads, Past
from tests.pallas_kernels.gpu_compiler import TARGETS, compile_for, mesh_of, needs_compiler

pytestmark = [pytest.mark.slow, needs_compiler]

DTYPES = ["bfloat16", "float16", "float32"]
MOST_SPILLED_BYTES = 512
POOL = 40_000  # pages or states: more than 4 GB of either, which takes 64-bit offsets

# XLA would not make a command buffer for the few launches of one operation.
jit = partial(jax.jit, compiler_options={"xla_gpu_graph_min_graph_size": 1})


def attention_operands(tokens, size, dtype, heads=(16, 4), stored=True):
    own, pool = Shape((tokens, heads[1], size), dtype), Shape((POOL, 64, heads[1], size), dtype)
    pages = Pages(pool, pool, PageTable(*[Shape((600,), "int32")] * 4)) if stored else None
    return Shape((tokens, heads[0], size), dtype), own, own, KeyRanges(*[Shape((tokens,), "int32")] * 2), pages


def delta_operands(tokens, chunk_size, dtype, heads=(16, 32), sizes=(128, 128)):
    key, gate = Shape((tokens, heads[0], sizes[0]), dtype), Shape((tokens, heads[1]), "float32")
    table = chunk_table([], chunk_size=chunk_size, capacity=tokens // 8 + 16)
    states = Shape((POOL // 10, heads[1], *sizes), "float32")
    return key, key, Shape((tokens, heads[1], sizes[1]), dtype), gate, gate, table, states


def assert_fits(program, launches, target, dtype, label):
    for kernel, count in launches.items():
        usage = program.usage(kernel)
        print(f"\njax {jax.__version__} {target} {kernel} {label} {dtype}: {usage}")
        assert program.launches(kernel) == count
        assert usage.shared_bytes <= TARGETS[target].shared_memory
        assert usage.shared_bytes > 0 or kernel == "short_conv"  # It alone has no product to stage.
        assert dtype == "float32" or usage.spilled_bytes < MOST_SPILLED_BYTES
    assert program.outside_command_buffers() == []


def check_attention(target, operands, *, exact=False):
    program = compile_for(mesh_of(target), jit(partial(masked_attention, exact=exact, kernels="triton")), *operands)
    tokens, _, size = operands[0].shape
    assert_fits(program, {"masked_attention": 1}, target, operands[0].dtype, f"{tokens=} {size=} {exact=}")
    # Room for the lists of tiles, but for no copy of the keys or of a pool.
    assert program.memory.temp_size_in_bytes < 512 * tokens + 2**16


def check_delta_rule(target, operands):
    program = compile_for(
        mesh_of(target), jit(partial(gated_delta_rule, kernels="triton"), donate_argnums=6), *operands
    )
    key, *_, table, states = operands
    label = f"tokens={key.shape[0]} size={key.shape[2]} chunk={table.chunk_size}"
    assert_fits(program, {"delta_solve": 1, "delta_scan": 1}, target, key.dtype, label)
    assert program.memory.alias_size_in_bytes == 4 * states.size
    assert program.memory.temp_size_in_bytes < states.size


def check_convolution(target, tokens, dtype, heads=(16, 128, 32, 128)):
    heads = Heads(*heads)
    # A joined projection has the gate's columns after the channels.
    x = Shape((tokens, heads.channels + 4160), "float32" if dtype == "float32" else "bfloat16")
    past = Past(Shape((tokens, 3), "int32"), Shape((4 * POOL, heads.channels), "float32"), Shape((1,), "int32"))
    convolve = jit(partial(short_conv, heads=heads, dtype=dtype))
    program = compile_for(mesh_of(target), convolve, x, past, Shape((4, heads.channels), "float32"))
    assert_fits(program, {"short_conv": 1}, target, dtype, f"{tokens=} size={heads.key_size}")
    # There is no room for a copy of the projection or of the stored lines.
    assert program.memory.temp_size_in_bytes < 2**16


@pytest.mark.parametrize(
    ("target", "tokens", "dtype", "sizes"),
    [
        *product(TARGETS, [64, 2048], ["bfloat16", "float32"], [(256, 2048, 512)]),
        ("sm_90", 512, "bfloat16", (256, 2048, 512)),
        ("sm_90", 4096, "bfloat16", (512, 4096, 1024)),  # These matrices need 64-bit offsets.
        ("sm_90", 96, "bfloat16", (12, 72, 40)),
    ],
)
def test_the_experts_compile_fit_and_copy_no_matrix(target, tokens, dtype, sizes):
    experts, width, inner = sizes
    choices = Shape((tokens, 8), "int32"), Shape((tokens, 8), "float32")
    gate_up, down = Shape((experts, 2 * inner, width), dtype), Shape((experts, width, inner), dtype)

    program = compile_for(mesh_of(target), jit(routed_mlp), Shape((tokens, width), dtype), *choices, gate_up, down)

    assert_fits(program, {"experts_up": 1, "experts_down": 1}, target, dtype, f"{tokens=} {sizes=}")
    assert program.memory.temp_size_in_bytes < 4 * (8 * tokens + 64 * experts) * (width + inner) + 2**16


@pytest.mark.parametrize(("target", "dtype"), list(product(TARGETS, DTYPES)))
def test_the_convolution_compiles_fits_and_reads_a_joined_projection_in_place(target, dtype):
    check_convolution(target, 2048, dtype)


@pytest.mark.parametrize(
    ("target", "size", "dtype"),
    # Only the vision tower attends in float16.
    [*product(TARGETS, [16, 64, 72, 128, 256], ["bfloat16", "float32"]), *product(TARGETS, [64, 72], ["float16"])],
)
def test_attention_compiles_and_fits(target, size, dtype):
    check_attention(target, attention_operands(2048, size, dtype))


@pytest.mark.parametrize(("target", "chunk_size", "dtype"), list(product(TARGETS, [16, 32, 64], DTYPES)))
def test_the_delta_rule_compiles_fits_and_keeps_its_pool_in_place(target, chunk_size, dtype):
    check_delta_rule(target, delta_operands(2048, chunk_size, dtype))


@pytest.mark.parametrize(("target", "tokens"), list(product(TARGETS, [32, 32768])))
def test_the_smallest_and_largest_buckets_compile(target, tokens):
    check_attention(target, attention_operands(tokens, 256, "bfloat16", heads=(24, 4)))
    check_delta_rule(target, delta_operands(tokens, 64, "float16", heads=(16, 48)))
    check_convolution(target, tokens, "float16", heads=(16, 128, 48, 128))


@pytest.mark.parametrize("target", TARGETS)
def test_exact_mode_the_vision_tower_and_odd_sizes_compile(target):
    check_attention(target, attention_operands(192, 256, "bfloat16"), exact=True)
    for dtype in ("float32", "float16"):
        check_attention(target, attention_operands(49152, 72, dtype, heads=(16, 16), stored=False))
    check_attention(target, attention_operands(96, 8, "bfloat16", heads=(1, 1)))
    check_delta_rule(target, delta_operands(96, 16, "bfloat16", heads=(2, 6), sizes=(24, 40)))
    check_convolution(target, 96, "float16", heads=(2, 24, 6, 40))


def test_both_kernels_compile_over_two_devices_with_no_traffic_between_them():
    mesh, heads = mesh_of("sm_89", devices=2), P(None, "heads")
    pool = P(None, None, "heads")
    attention_specs = (heads, heads, heads, KeyRanges(P(), P()), Pages(pool, pool, P()))
    delta_specs = (*[heads] * 5, P(), heads)

    def placed(spec, part):
        return jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec)), part)

    for operation, specs, operands, kernel in [
        (masked_attention, attention_specs, attention_operands(256, 256, "bfloat16"), "masked_attention"),
        (gated_delta_rule, delta_specs, delta_operands(256, 32, "bfloat16"), "delta_solve"),
    ]:
        sharded = jax.shard_map(operation, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
        program = compile_for(mesh, jit(sharded), *jax.tree.map(placed, specs, operands))

        assert program.launches(kernel) == 1
        assert program.outside_command_buffers() == []
        assert not any(word in program.text for word in ("all-gather", "all-reduce", "all-to-all", "collective"))


@pytest.mark.parametrize(("target", "dtype"), list(product(TARGETS, ["bfloat16", "float32"])))
def test_the_derivative_of_the_delta_rule_compiles_without_a_loop(target, dtype):
    *tokens, _, states = delta_operands(2048, 64, dtype)
    table, states = chunk_table([], capacity=40), states.update(shape=(20, *states.shape[1:]))

    def slopes(tokens, table, states):
        return jax.grad(lambda tokens: gated_delta_rule(*tokens, table, states, kernels="triton")[0].sum())(tokens)

    program = compile_for(mesh_of(target), jax.jit(slopes, compiler_options=COMPILER_OPTIONS), tokens, table, states)

    for kernel in ("delta_states", "delta_scan_back", "delta_slopes"):
        print(f"\n{kernel}: {program.usage(kernel)}")
        assert program.launches(kernel) == 1
        assert program.usage(kernel).shared_bytes <= TARGETS[target].shared_memory
    assert " while(" not in program.text


@pytest.mark.parametrize(
    ("target", "sizes", "dtype"),
    [("sm_90", (16, 16), "bfloat16"), ("sm_90", (24, 40), "bfloat16"), ("sm_89", (64, 64), "float32")],
)
def test_the_derivative_of_the_delta_rule_compiles_for_small_heads(target, sizes, dtype):
    trial = trial_of(Case("delta slopes", sizes, dtype))

    program = compile_for(mesh_of(target), jit(partial(trial.operation, kernels="triton")), *trial.operands)

    assert program.launches("delta_slopes") == 1


@pytest.mark.parametrize(
    ("target", "choice", "case"),
    [
        (target, choice, case)
        for target, choice in [*product(TARGETS, ["triton"]), ("sm_90", "auto")]
        for case in SUPPORTED_MODELS
        if case.operation in ("rotary", "product", "8-bit product", "norm")
    ],
    ids=str,
)
def test_the_heads_the_products_and_the_norm_compile_as_the_start_up_check_runs_them(target, choice, case):
    trial = trial_of(case)

    program = compile_for(mesh_of(target), jit(partial(trial.operation, kernels=choice)), *trial.operands)

    assert program.ptx or program.launches("matrix_product")
    assert program.outside_command_buffers() == []
