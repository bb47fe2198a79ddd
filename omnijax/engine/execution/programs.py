"""Two jitted programs wrap the forward pass: `continue_` serves, and `prefill` trains and inspects."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from omnijax.engine.execution.compiling import COMPILER_OPTIONS
from omnijax.engine.execution.exporting import call_traced_once
from omnijax.engine.execution.flat import Flat, Integers
from omnijax.engine.execution.logits import picked_logits
from omnijax.engine.execution.memory import Memory, scratch_store, to_devices, to_host
from omnijax.engine.execution.reads import at_reads
from omnijax.engine.execution.seal import sealed
from omnijax.engine.execution.weights import Weights
from omnijax.model.config import DecoderConfig
from omnijax.model.decoder import Decoder
from omnijax.model.forward import embed, feed_forward, run_layers
from omnijax.model.numerics import Numerics
from omnijax.model.pack import Pack, Store, store_shardings
from omnijax.model.sharding import kept_whole
from pallas_kernels.tables import Table


class Readout(NamedTuple):
    """The readout lists what a pass itself sends back. A line is an index into `Pack.reads`."""

    sent: Int[Table, " sent"]
    """The hidden states of these lines go to the host."""
    pick_lines: Int[Table, " picks"]
    pick_tokens: Int[Table, " picks"]
    stamp: Int[Table, ""]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Fixed:
    """This compiles a block's first layer in. A GPU is slow to run one program on other weights than the last time."""

    layer: int


def continue_(
    weights: Weights, memory: Memory, pack: Integers, config: DecoderConfig, numerics: Numerics, *, fixed: bool
) -> tuple[Int[Array, " words"], Memory]:
    """Start a pack whose roots hang off stored prefixes, and do not wait for it. `pack` holds a `Pack` and a `Readout`.

    `memory` is donated. What the pack keeps goes to its store, and the hidden states at `Pack.reads` to its lines.
    Its sealed numbers are a flag that is 1 if all is finite, then the readout's logits, then its hidden states.
    With `fixed`, each block has a program of its own, and hands the pack on to the next.
    """
    result: Any = pack if fixed else (pack := to_devices(pack, numerics))
    for start, block in zip(weights.starts, weights.blocks, strict=False):
        given = (result, Fixed(start)) if fixed else (pack, start)
        result, memory = run_block(block, weights.ends, memory, *given, config, numerics)
    return result, memory


@partial(jax.jit, static_argnames=("config", "numerics"), donate_argnames="memory", compiler_options=COMPILER_OPTIONS)
def run_block(
    block: Flat,
    ends: Flat,
    memory: Memory,
    integers: Integers,
    first_layer: Int[Array, ""] | int | Fixed,
    config: DecoderConfig,
    numerics: Numerics,
) -> tuple[Int[Array, " words"] | Integers, Memory]:
    """The first block also embeds, and only the last one's numbers count. Any other `Fixed` one returns `integers`."""
    fixed, mesh = isinstance(first_layer, Fixed), numerics.mesh
    if fixed and not mesh:
        # The copy comes first, or what does not wait for it would run outside the command buffer.
        integers, memory = lax.optimization_barrier((jax.device_put(integers, jax.memory.Space.Device), memory))
    run = partial(call_traced_once, _run_block) if fixed and not mesh else _run_block
    (lines, *store), numbers = run(block, ends, memory, integers, first_layer, config=config, numerics=numerics)
    result = integers if numbers is None else numbers
    if mesh:  # They must leave as they came, or the next call would compile again, and copy them.
        result, lines = jax.tree.map(partial(kept_whole, mesh=mesh), (result, lines))
        store = map(lax.with_sharding_constraint, store, store_shardings(mesh, store))
    elif fixed and numbers is not None:
        # The copy comes last, or it would push what follows it out of the command buffer.
        numbers, lines, store = lax.optimization_barrier((numbers, lines, store))
        result = to_host(numbers)
    return result, Memory(Store(*store), lines)


def _run_block(
    block: Flat,
    ends: Flat,
    memory: Memory,
    integers: Integers,
    first_layer: Int[Array, ""] | int | Fixed,
    *,
    config: DecoderConfig,
    numerics: Numerics,
) -> tuple[tuple[Array, ...], Array | None]:
    """Give the lines with the store's pools, and the numbers. A `Fixed` block that is not the last has no numbers."""
    (pack, readout), (embedding, norm, output) = integers.tables(), ends.modules()
    layers = [layer.modules() for layer in block.modules()]
    start = first_layer.layer if isinstance(first_layer, Fixed) else first_layer
    # A GPU would fuse a bare slice into the first product, and run that outside the command buffer.
    x = lax.optimization_barrier(memory.lines[: len(pack.tokens)])
    x = jnp.where(start == 0, embed(embedding, pack, x, numerics), x)
    x, store = run_layers(layers, x, pack, memory.store, start, numerics)
    finite = jnp.all(jnp.isfinite(x) | (pack.ranges.first >= pack.ranges.last)[:, None])

    def finish(x: Array) -> tuple[Array, Array]:
        hidden = at_reads(layers[-1], norm, x, pack, numerics)
        read_finite = jnp.all(jnp.isfinite(hidden) | (jnp.arange(len(x)) >= pack.read_count)[:, None])
        table = (embedding if output is None else output).weight[...]
        logits = picked_logits(table, hidden[readout.pick_lines], readout.pick_tokens, numerics)
        # Fused into the concatenation, each logit's sum would be left to a single thread of a GPU.
        parts = lax.optimization_barrier([(finite & read_finite)[None], logits, hidden[readout.sent].ravel()])
        return jnp.concatenate(parts), hidden

    def go_on(x: Array) -> tuple[Array, Array]:
        size = 1 + len(readout.pick_lines) + len(readout.sent) * config.width
        return jnp.zeros(size, jnp.float32), feed_forward(layers[-1], x, numerics)

    last = start + len(layers) == len(config.layer_types)
    if isinstance(first_layer, Fixed):
        result, x = finish(x) if last else (None, feed_forward(layers[-1], x, numerics))
    else:
        result, x = _either(last, finish, go_on, x)
    # A GPU would run a slice's update on a stream of its own, outside the command buffer, but not a scatter.
    lines = memory.lines.at[jnp.arange(len(x))].set(x, unique_indices=True, mode="promise_in_bounds")
    return (lines, *store), None if result is None else sealed(result, readout.stamp)


def _either(condition: Any, if_true: Any, if_false: Any, x: Array) -> Any:
    def without_branching(x: Array) -> Any:
        # Outside a CUDA graph, a branch would make a GPU's pass wait for the host.
        return jax.tree.map(partial(jnp.where, condition), if_true(x), if_false(x))

    return lax.platform_dependent(x, cpu=partial(lax.cond, condition, if_true, if_false), default=without_branching)


def prefill(decoder: Decoder, pack: Pack, numerics: Numerics, layer: int | None = None) -> Float[Array, "tokens width"]:
    """Run a pack from nothing, and give the hidden states at `Pack.reads`. It is pure, and differentiable.

    With `layer`, they are the residual stream after that many layers, in place of the final norm's output. Each kind
    of layer is one program, so compiling takes as long for 64 layers as for 4.
    """
    pack = jax.device_put(pack)
    x = _embed(Flat.of(decoder.embed_tokens), pack, numerics)
    for module in list(decoder.layers)[:layer]:
        x = run_layer(Flat.of(module), x, pack, decoder.config, numerics)
    return _read(Flat.of(decoder.norm if layer is None else None), x, pack)


@partial(jax.jit, static_argnames="numerics")
def _embed(embedding: Flat, pack: Pack, numerics: Numerics) -> Float[Array, "tokens width"]:
    return embed(embedding.modules(), pack, pack.features, numerics)


@partial(jax.jit, static_argnames=("config", "numerics"))
@partial(jax.checkpoint, static_argnums=(3, 4))
def run_layer(layer: Flat, x: Array, pack: Pack, config: DecoderConfig, numerics: Numerics) -> Array:
    # A fork takes three chunks at least, and the backward pass carries every scratch slot through every chunk.
    store = scratch_store(config, numerics, forks=len(pack.chunks.chunk_start) // 2)
    module = layer.modules()
    return feed_forward(module, run_layers([module], x, pack, store, 0, numerics)[0], numerics)


@jax.jit
def _read(norm: Flat, x: Array, pack: Pack) -> Float[Array, "tokens width"]:
    module = norm.modules()
    return x[pack.reads] if module is None else module(x[pack.reads])
