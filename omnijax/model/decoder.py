"""This is the Qwen3.5 text decoder. The other backbones are configurations of it."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.attention import Attention
from omnijax.model.config import DecoderConfig, LayerType
from omnijax.model.delta_net import GatedDeltaNet
from omnijax.model.experts import MixtureOfExperts
from omnijax.model.layers import Embedding, GatedMLP
from omnijax.model.norms import RMSNorm
from omnijax.model.numerics import Numerics, tokenwise
from omnijax.model.pack import Pack, Store


class DecoderLayer(nnx.Module):
    """A layer runs in two halves, because the last layer needs its second half only where it is read."""

    def __init__(self, config: DecoderConfig, layer_type: LayerType, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.layer_type = layer_type
        self.input_layernorm = RMSNorm(config.width, config.norm_eps, config.norm_offset)
        if layer_type == "full_attention":
            self.self_attn = Attention(config, dtype=dtype, rngs=rngs)
        else:
            self.linear_attn = GatedDeltaNet(config, dtype=dtype, rngs=rngs)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps, config.norm_offset)
        if config.experts:
            self.mlp = MixtureOfExperts(config, dtype=dtype, rngs=rngs)
        else:
            self.mlp = GatedMLP(config.width, config.mlp_width, dtype=dtype, rngs=rngs)

    def mix(
        self, x: Float[Array, "tokens width"], pack: Pack, store: Store, cache_layer: Int[Array, ""], numerics: Numerics
    ) -> tuple[Float[Array, "tokens width"], Store]:
        """`cache_layer` counts the layers of this type below this one."""
        mixer = self.self_attn if self.layer_type == "full_attention" else self.linear_attn
        norm = partial(mixer.normed, self.input_layernorm, numerics=numerics)
        with jax.named_scope(self.layer_type):
            return mixer(x, tokenwise(norm, numerics, x), pack, store, cache_layer, numerics)

    def feed_forward(self, x: Float[Array, "lines width"], numerics: Numerics) -> Float[Array, "lines width"]:
        norm, mlp = self.post_attention_layernorm, self.mlp
        with jax.named_scope("mlp"):
            if isinstance(mlp, MixtureOfExperts):
                return x + mlp(tokenwise(partial(norm, numerics=numerics), numerics, x), numerics)

            def dense(x: Array) -> Array:
                inner = mlp.inner(mlp.normed(norm, x, numerics), numerics)
                return mlp.down_proj.added_to(x, inner, numerics)

            return tokenwise(dense, numerics, x)


class Decoder(nnx.Module):
    """The decoder holds parameters only. `omnijax.model.forward` runs them."""

    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocabulary, config.width, dtype=dtype, rngs=rngs)
        self.layers = nnx.List([DecoderLayer(config, kind, dtype=dtype, rngs=rngs) for kind in config.layer_types])
        self.norm = RMSNorm(config.width, config.norm_eps, config.norm_offset)
        if not config.tied:
            self.lm_head = Embedding(config.vocabulary, config.width, dtype=dtype, rngs=rngs)

    @property
    def output_table(self) -> Float[Array, "vocabulary width"]:
        return (self.embed_tokens if self.config.tied else self.lm_head).weight.get_value()
