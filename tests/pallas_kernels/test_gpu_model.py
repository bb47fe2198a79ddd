"""The whole model under XLA's GPU compiler, with abstract weights. Run with `-s` to see its memory."""

import math
import re
from dataclasses import replace
from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.checkpoints.quantizing import abstract_eight_bits
from omnijax.engine.cache.pool import Pool
from omnijax.engine.cache.prefixes import Reservation
from omnijax.engine.execution.flat import Integers
from omnijax.engine.execution.memory import memory_shapes
from omnijax.engine.execution.pictures import PictureEncoder, _whole_tower
from omnijax.engine.execution.programs import Fixed, prefill, run_block
from omnijax.engine.execution.readout import first_readout
from omnijax.engine.execution.reads import SMALLEST_BRANCHING_PACK
from omnijax.engine.execution.weights import Weights, _join
from omnijax.engine.planning.arrangement import Arrangement
from omnijax.engine.planning.buckets import Buckets
from omnijax.engine.planning.layout import lay_out
from omnijax.engine.tuning import GPU
from omnijax.limits import Limits
from omnijax.model.decoder import Decoder
from omnijax.model.layers import Linear, SharedInput
from omnijax.model.matrices import TransposedParam
from omnijax.model.numerics import Numerics
from omnijax.model.vision import VisionTower
from omnijax.synthetic.shapes import SHAPES
from tests.pallas_kernels.gpu_compiler import TARGETS, compile_for, mesh_of, needs_compiler

pytestmark = [pytest.mark.slow, needs_compiler]

BFLOAT16 = Numerics("bfloat16")
BUCKETS = Buckets.of(GPU, row_tokens=Limits().row_tokens, exact=False)


def abstract_decoder(shape, *, joined, quantize=False, transposed=False):
    def join(decoder):
        for _, module in [*nnx.iter_modules(decoder)]:
            if joined and isinstance(module, SharedInput):
                module.join(_join([part.operand() for part in module.alike()]))
        return decoder

    def transpose(decoder):
        for _, module in [*nnx.iter_modules(decoder)]:
            name = "joined" if isinstance(module, SharedInput) else "weight" if isinstance(module, Linear) else ""
            matrix = getattr(module, name, None)
            if transposed and type(matrix) is nnx.Param and matrix.dtype == jnp.bfloat16:
                setattr(module, name, TransposedParam(matrix[...].T))
        return decoder

    decoder = nnx.eval_shape(lambda: Decoder(SHAPES[shape][0], dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    if quantize:
        abstract_eight_bits(decoder)
    return jax.eval_shape(lambda decoder: transpose(join(decoder)), decoder)


@cache
def weights_of(shape, cuts=(), quantize=False, transposed=False):
    layers = len(SHAPES[shape][0].layer_types)
    decoder = abstract_decoder(shape, joined=True, quantize=quantize, transposed=transposed)
    return Weights.of(decoder, tuple(int(share * layers) for share in (0, *cuts)))


def empty_layout(config, tokens):
    return lay_out(Arrangement({}, Reservation(), config, BUCKETS), tokens)


def size(arrays):
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def compile_pass(target, shape, tokens, quantize=False, numerics=BFLOAT16):
    """The programs that a server runs, one after the other, and its store with a cache of 1 GB."""
    config, weights = SHAPES[shape][0], weights_of(shape, GPU.cuts, quantize, target == "sm_90")
    pool = Pool(config, jnp.bfloat16, cache_bytes=2**30, row_pages=BUCKETS.listed_pages)
    memory = memory_shapes(config, BFLOAT16, pages=pool.pages, slots=pool.slots, lines=max(tokens, BUCKETS.budget))
    layout = empty_layout(config, tokens)
    integers = Integers.of((layout.pack, first_readout(layout.wants, tokens, BFLOAT16)))
    compile_block = partial(compile_for, mesh_of(target), run_block, config=config, numerics=numerics)
    calls = zip(weights.blocks, map(Fixed, weights.starts), strict=True)
    return [compile_block(block, weights.ends, memory, integers, start) for block, start in calls], memory.store


def assert_hold_the_kernels(programs, config):
    for kernel in ("rotary_heads", "masked_attention"):
        assert sum(program.launches(kernel) for program in programs) == config.attention_layers
    for kernel in ("short_conv", "delta_solve", "delta_scan"):
        assert sum(program.launches(kernel) for program in programs) == config.delta_layers
    # The last MLP is in both arms of a branch.
    mlps = len(config.layer_types) + sum(program.text.count(" conditional(") for program in programs)
    for kernel in ("experts_up", "experts_down", "experts_sum"):
        assert sum(program.launches(kernel) for program in programs) == mlps * bool(config.experts)


def branches_of(programs, tokens):
    """Only the last call of a large pack has a branch, which chooses the lines of the last MLP."""
    return zip(programs, [*[0] * (len(programs) - 1), int(tokens >= SMALLEST_BRANCHING_PACK)], strict=True)


def assert_never_waits_for_the_host(program, branches=0):
    assert program.text.count(" conditional(") == branches
    assert not re.search(r" (while|infeed|outfeed|send|recv)\(|callback", program.text)
    # Only the copy of the last call's numbers to the host follows the command buffer.
    assert [step for step in program.outside_command_buffers() if not re.match("k(Async|Copy)", step)] == []
    assert program.text.count(" copy-start(") <= 1


def assert_keeps_the_store_in_place(program, store):
    assert program.memory.alias_size_in_bytes >= size(store)
    pools = {part.size for part in store}
    copied = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose|convert|select)\(", program.text)
    assert [shape for shape in copied if math.prod(map(int, shape.split(","))) in pools] == []


@pytest.mark.parametrize(
    ("target", "shape", "tokens"),
    [
        *product(TARGETS, ["4b"], [BUCKETS.usual[0], BUCKETS.budget]),
        ("sm_89", "4b", 32768),
        ("sm_90", "27b", 512),
        ("sm_90", "35b-a3b", 2048),
    ],
)
def test_each_call_of_the_pass_that_a_server_runs_is_one_cuda_graph(target, shape, tokens):
    programs, store = compile_pass(target, shape, tokens)

    working = max(one.memory.temp_size_in_bytes + one.memory.output_size_in_bytes for one in programs) - size(store)
    parts = {
        "weights": size(weights_of(shape).blocks) + size(weights_of(shape).ends),
        "store": size(store),
        "working": working,
    }
    print(f"\n{target} {shape} {tokens=}", {name: f"{part / 2**30:.2f} GiB" for name, part in parts.items()})
    assert_hold_the_kernels(programs, SHAPES[shape][0])
    for program, branches in branches_of(programs, tokens):
        assert_never_waits_for_the_host(program, branches)
        assert_keeps_the_store_in_place(program, store)
        assert len(re.findall("kCommandBuffer", program.thunks)) == 1


@pytest.mark.parametrize(("target", "tokens"), [("sm_90", 64), ("sm_90", 2048), ("sm_89", 2048)])
def test_a_pass_in_8_bits_multiplies_integers_and_copies_no_matrix(target, tokens):
    programs, _ = compile_pass(target, "4b", tokens, quantize=True)

    weights = weights_of("4b", quantize=True)
    print(f"\n{(size(weights.blocks) + size(weights.ends)) / 2**30:.2f} GiB of weights")
    matrices = [leaf.shape for leaf in jax.tree.leaves(weights.blocks) if leaf.dtype == jnp.int8]
    text, layers = "".join(program.text for program in programs), len(SHAPES["4b"][0].layer_types) - 2
    assert sum(program.launches("matrix_product") for program in programs) >= len(matrices) == 4 * layers
    assert sum(program.launches("round_lines") for program in programs) == 4 * layers
    assert not re.search(r"= \(s32\[\S* \S* custom-call\(.*__cublas", text)
    made = re.findall(r"= \w+\[(\d+),(\d+)\]\S* (?:copy|transpose|convert|concatenate|pad)\(", text)
    assert not {tuple(sorted(map(int, shape))) for shape in made} & {tuple(sorted(shape)) for shape in matrices}
    for program, branches in branches_of(programs, tokens):
        assert_never_waits_for_the_host(program, branches)


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_each_call_of_a_pass_in_exact_mode_is_one_cuda_graph_with_no_product_of_the_library(target):
    programs, store = compile_pass(target, "4b", 256, numerics=Numerics("bfloat16", exact=True))

    assert_hold_the_kernels(programs, SHAPES["4b"][0])
    for program in programs:
        assert "__cublas" not in program.text
        assert_never_waits_for_the_host(program)
        assert_keeps_the_store_in_place(program, store)


def test_no_launch_of_the_tower_only_fetches_a_bias():
    tower = VisionTower(replace(SHAPES["4b"][1], depth=2), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    encoder = PictureEncoder(tower, BFLOAT16, one_program=True, budget=BUCKETS.budget)
    inputs = map(np.concatenate, encoder._inputs([], 2560))

    program = compile_for(mesh_of("sm_90"), _whole_tower, encoder._embeddings, encoder._parts, *inputs, BFLOAT16)

    assert program.launches("masked_attention") == 2
    launched = program.text[program.text.index("\nENTRY") :]
    assert not re.findall(r"= f(?:16|32)\[\d+\]\S* (?:fusion|slice|convert)\(.*", launched)


@pytest.mark.parametrize("target", TARGETS)
def test_prefill_compiles_whole(target):
    decoder = abstract_decoder("4b", joined=False)
    pack = empty_layout(decoder.config, 512).pack

    program = compile_for(
        mesh_of(target), jax.jit(prefill, static_argnames="numerics"), decoder, pack, numerics=BFLOAT16
    )

    assert_hold_the_kernels([program], decoder.config)
    assert_never_waits_for_the_host(program)
