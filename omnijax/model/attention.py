"""Run gated grouped-query attention over a pack and the stored pages that it lists."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.config import DecoderConfig
from omnijax.model.layers import Linear, SharedInput, cos_sin_of
from omnijax.model.norms import Normed, RMSNorm
from omnijax.model.numerics import Numerics, tokenwise
from omnijax.model.pack import NOTHING, Pack, Store
from omnijax.model.sharding import BY_HEADS, PAGES_BY_HEADS, WHOLE, HeadSplit, on_each_device
from pallas_kernels import KeyRanges, Pages, masked_attention
from pallas_kernels.rotary_heads.api import rotary_heads
from pallas_kernels.rotary_heads.operands import Heads, Pools
from pallas_kernels.rotary_heads.xla import keep
from pallas_kernels.tables import PAGE_SIZE


class Attention(SharedInput):
    PROJECTIONS = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__()
        self.config = config
        inner, kv_inner = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_proj = Linear(config.width, inner * (2 if config.output_gate else 1), dtype=dtype, rngs=rngs)
        self.k_proj = Linear(config.width, kv_inner, dtype=dtype, rngs=rngs)
        self.v_proj = Linear(config.width, kv_inner, dtype=dtype, rngs=rngs)
        self.o_proj = Linear(inner, config.width, dtype=dtype, rngs=rngs)
        if config.query_key_norm:
            self.q_norm = RMSNorm(config.head_size, config.norm_eps, config.norm_offset)
            self.k_norm = RMSNorm(config.head_size, config.norm_eps, config.norm_offset)

    def __call__(
        self,
        stream: Float[Array, "tokens width"],
        x: Normed,
        pack: Pack,
        store: Store,
        cache_layer: Int[Array, ""],
        numerics: Numerics,
    ) -> tuple[Float[Array, "tokens width"], Store]:
        """Add the result for `x` to the residual `stream`. `cache_layer` counts the attention layers below this one."""
        config, dtype = self.config, numerics.activation_dtype
        heads = Heads(config.heads, config.kv_heads, config.head_size, self.q_proj.outputs // config.heads)
        parts, whole = tokenwise(partial(self.project, numerics=numerics, dtype=dtype), numerics, x)
        gate = parts[0].reshape(len(stream), config.heads, -1)[..., config.head_size :]
        # The pages are written before they are read, so that no older version of a pool has to stay alive.
        page, offset = jnp.divmod(pack.page_places, PAGE_SIZE)
        places = (page * config.attention_layers + cache_layer) * PAGE_SIZE + offset
        pools = Pools(store.keys, store.values, jnp.where(pack.page_places == NOTHING, NOTHING, places))
        query, key, value, written = rotary_heads(
            parts if whole is None else [whole],
            tokenwise(partial(rotary_cos_sin, config), numerics, pack.positions),
            jnp.stack([self.q_norm.gain(), self.k_norm.gain()]) if config.query_key_norm else None,
            pools if len(store.keys) and not numerics.mesh else None,
            heads=heads,
            dtype=dtype,
            eps=config.norm_eps,
            exact=numerics.tiled,
            kernels=numerics.unsplit_kernels,
        )
        split = HeadSplit(config.kv_heads, config.heads, numerics.devices)
        query, key, value, pages = split.users(query), split.keys(key), split.keys(value), None
        if len(store.keys):
            keys, values, _ = written or keep(pools, key, value)
            store = store._replace(keys=keys, values=values)
            pages = Pages(
                keys, values, pack.pages._replace(page=pack.pages.page * config.attention_layers + cache_layer)
            )
        mixed = attend(query, key, value, pack.ranges, pages, numerics)[:, : config.heads]
        return tokenwise(partial(self._output, numerics=numerics), numerics, stream, mixed, gate), store

    def _output(self, stream: Array, mixed: Array, gate: Array, numerics: Numerics) -> Array:
        if self.config.output_gate:
            mixed = mixed * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj.added_to(stream, mixed.reshape(len(mixed), -1), numerics)


def attend(query: Array, key: Array, value: Array, ranges: KeyRanges, pages: Pages | None, numerics: Numerics) -> Array:
    """The heads must be split already, if there are several devices."""
    kernel = partial(masked_attention, exact=numerics.exact, kernels=numerics.kernels)
    stored: Any = PAGES_BY_HEADS, PAGES_BY_HEADS, WHOLE
    inputs = BY_HEADS, BY_HEADS, BY_HEADS, WHOLE, pages and Pages(*stored)
    return on_each_device(numerics.mesh, kernel, inputs, BY_HEADS)(query, key, value, ranges, pages)


def rotary_cos_sin(config: DecoderConfig, positions: Int[Array, "tokens 3"]) -> Float[Array, "tokens 2 pairs"]:
    """Each pair of channels turns with one of a token's three positions: in time, in height or in width."""
    pair = np.arange(config.rotary_size // 2)
    axis = np.zeros_like(pair)
    if config.mrope_section:
        axis = np.where(pair < 3 * np.array(config.mrope_section)[pair % 3], pair % 3, 0)
    frequencies = config.rope_theta ** (-2 * pair / config.rotary_size)
    if scaling := config.rotary_scaling:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        frequencies *= np.interp(turns, (scaling.few_turns, scaling.many_turns), (1 / scaling.factor, 1))
    return cos_sin_of(jnp.asarray(positions, jnp.float32)[:, axis] * frequencies.astype(np.float32))
