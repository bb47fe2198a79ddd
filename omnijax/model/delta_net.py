"""Gated DeltaNet runs a short convolution and then the gated delta rule, both along each token's ancestors."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.config import DecoderConfig
from omnijax.model.layers import Linear, SharedInput
from omnijax.model.norms import Normed, RMSNorm
from omnijax.model.numerics import Numerics, tokenwise
from omnijax.model.pack import NOTHING, SCRATCH_SLOTS, Pack, Store
from omnijax.model.sharding import BY_HEADS, WHOLE, HeadSplit, on_each_device
from pallas_kernels import gated_delta_rule
from pallas_kernels.short_conv.api import short_conv
from pallas_kernels.short_conv.operands import Heads, Past, Tails
from pallas_kernels.tables import Table


class ShortConv(nnx.Module):
    """This holds the taps of a depthwise causal convolution. `weight` is `[taps, channels]`, oldest first."""

    def __init__(self, channels: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.params.normal((width, channels)) / width)


class GatedDeltaNet(SharedInput):
    PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")

    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__()
        assert config.delta
        self.shape = delta = config.delta
        self.layers = config.delta_layers
        inner = delta.value_heads * delta.value_size
        self.in_proj_qkv = Linear(config.width, delta.conv_channels, dtype=dtype, rngs=rngs)
        self.in_proj_z = Linear(config.width, inner, dtype=dtype, rngs=rngs)
        self.in_proj_a = Linear(config.width, delta.value_heads, dtype=dtype, rngs=rngs)
        self.in_proj_b = Linear(config.width, delta.value_heads, dtype=dtype, rngs=rngs)
        self.conv1d = ShortConv(delta.conv_channels, delta.conv_width, rngs=rngs)
        self.A_log = nnx.Param(jnp.zeros(delta.value_heads, jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(delta.value_heads, jnp.float32))
        self.norm = RMSNorm(delta.value_size, config.norm_eps, offset=0)
        self.out_proj = Linear(inner, config.width, dtype=dtype, rngs=rngs)

    def __call__(
        self,
        stream: Float[Array, "tokens width"],
        x: Normed,
        pack: Pack,
        store: Store,
        cache_layer: Int[Array, ""],
        numerics: Numerics,
    ) -> tuple[Float[Array, "tokens width"], Store]:
        """Add the result for `x` to the residual `stream`. `cache_layer` counts the delta layers below this one."""
        projected, gate, log_decay, beta = tokenwise(partial(self._project, numerics=numerics), numerics, x)
        (query, key, value), tails = self._convolve(projected, pack, store.tails, cache_layer, numerics)

        def own(slots: Table) -> Array:
            stored = SCRATCH_SLOTS + (slots - SCRATCH_SLOTS) * self.layers + cache_layer
            return jnp.where(slots < SCRATCH_SLOTS, slots, stored)

        chunks = pack.chunks
        chunks = replace(chunks, chunk_target=own(chunks.chunk_target), segment_source=own(chunks.segment_source))
        split = HeadSplit(self.shape.key_heads, self.shape.value_heads, numerics.devices)
        kernel = partial(gated_delta_rule, kernels=numerics.kernels)
        output, states = on_each_device(numerics.mesh, kernel, (*[BY_HEADS] * 5, WHOLE, BY_HEADS), BY_HEADS)(
            *map(split.keys, (query, key)), *map(split.users, (value, log_decay, beta)), chunks, store.states
        )
        output = tokenwise(partial(self._output, numerics=numerics), numerics, stream, output[:, : split.heads], gate)
        return output, store._replace(states=states, tails=tails)

    def _project(self, x: Normed, numerics: Numerics) -> tuple[Array, Array, Array, Array]:
        (projected, gate, *others), whole = self.project(x, numerics, numerics.activation_dtype)
        decay, strength = (part.astype(jnp.float32) for part in others)
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(decay + self.dt_bias[...])
        return projected if whole is None else whole, gate, log_decay, jax.nn.sigmoid(strength)

    def _convolve(
        self, x: Array, pack: Pack, tails: Float[Array, "tail_lines channels"], cache_layer: Array, numerics: Numerics
    ) -> tuple[tuple[Array, Array, Array], Float[Array, "tail_lines channels"]]:
        """Give the queries, keys and values, and the store's tails with those that this pack keeps."""
        shape, reach = self.shape, self.shape.conv_width - 1

        def spread(history: Table) -> Array:
            # A slot holds every layer's tail, so the slots of one layer lie that far apart.
            slot = (NOTHING - 1 - history) // max(reach, 1)
            return jnp.where(history < NOTHING, history - slot * (self.layers - 1) * reach, history)

        slots = pack.tail_slots[:, None]
        targets = jnp.where(slots == NOTHING, NOTHING, slots * self.layers * reach + jnp.arange(reach))
        query, key, value, written = short_conv(
            x,
            Past(spread(pack.history), tails, jnp.reshape(cache_layer * reach, 1)),
            self.conv1d.weight[...],
            Tails(spread(pack.tail_history).ravel(), targets.ravel()) if len(tails) else None,
            heads=Heads(shape.key_heads, shape.key_size, shape.value_heads, shape.value_size),
            dtype=numerics.fine_dtype,
            exact=numerics.exact,
            kernels=numerics.unsplit_kernels,
        )
        return (query, key, value), jnp.asarray(written)

    def _output(self, stream: Array, output: Array, gate: Array, numerics: Numerics) -> Array:
        gated = self.norm(output, numerics) * jax.nn.silu(gate.reshape(output.shape).astype(jnp.float32))
        return self.out_proj.added_to(stream, gated.reshape(len(gate), -1), numerics)
