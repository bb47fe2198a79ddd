"""In a mixture of experts, a router sends each token through a few of many small MLPs, beside one that all share."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.config import DecoderConfig
from omnijax.model.layers import GatedMLP, Linear, random_weight
from omnijax.model.numerics import Numerics, addend, tokenwise
from omnijax.model.sharding import AXIS, BY_EXPERTS, BY_HEADS, WHOLE, on_each_device
from pallas_kernels.experts.api import routed_mlp
from pallas_kernels.rounding import sum_in_order


class Experts(nnx.Module):
    """The matrices keep their published layout, outputs first, which is the one that the kernel reads fastest."""

    def __init__(self, count: int, width: int, inner: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.gate_up_proj = random_weight((count, 2 * inner, width), dtype, rngs)
        self.down_proj = random_weight((count, width, inner), dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        chosen: Int[Array, "tokens chosen"],
        shares: Float[Array, "tokens chosen"],
        numerics: Numerics,
    ) -> Float[Array, "tokens devices width"]:
        """Each device holds whole experts, and gives the sum over its own."""
        gate_up, down = self.gate_up_proj[...], self.down_proj[...]
        divided = numerics.mesh is not None and len(down) % numerics.devices == 0

        def own_part(x: Array, chosen: Array, shares: Array, gate_up: Array, down: Array) -> Array:
            first = lax.axis_index(AXIS) * len(down) if divided else 0
            kernel = partial(routed_mlp, exact=numerics.exact, kernels=numerics.kernels)
            return kernel(x, chosen - first, shares, gate_up, down)[:, None]

        matrices, parts = (BY_EXPERTS, BY_HEADS) if divided else (WHOLE, WHOLE)
        x = x.astype(jnp.promote_types(down.dtype, numerics.dtype))
        run = on_each_device(numerics.mesh, own_part, (WHOLE, WHOLE, WHOLE, matrices, matrices), parts)
        return run(x, chosen, shares, gate_up, down)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        assert config.experts
        self.chosen = config.experts.chosen
        self.gate = Linear(config.width, config.experts.count, rngs=rngs)
        """The router stays in float32, because rounding near a tie would change a token's experts."""
        self.experts = Experts(config.experts.count, config.width, config.experts.width, dtype=dtype, rngs=rngs)
        self.shared_expert = GatedMLP(config.width, config.mlp_width, dtype=dtype, rngs=rngs)
        self.shared_expert_gate = Linear(config.width, 1, rngs=rngs)

    def __call__(self, x: Float[Array, "tokens width"], numerics: Numerics) -> Float[Array, "tokens width"]:
        # The experts take all tokens at once even in exact mode, or every tile would read nearly all their matrices.
        routed = self.experts(x, *tokenwise(partial(self._route, numerics=numerics), numerics, x), numerics)
        return tokenwise(partial(self._with_shared, numerics=numerics), numerics, x, routed)

    def _route(self, x: Array, numerics: Numerics) -> tuple[Int[Array, "tokens chosen"], Float[Array, "tokens chosen"]]:
        # Otherwise XLA keeps float32 weights as wide as it can on the tensor cores, which a kernel has to be told.
        router = replace(numerics, dtype="float32") if numerics.ordered else numerics
        logits, chosen = lax.top_k(self.gate(x, router), self.chosen)
        if not numerics.ordered:
            return chosen, jax.nn.softmax(logits)
        weights = jnp.exp(logits - logits[:, :1])
        return chosen, weights / sum_in_order(weights)[:, None]

    def _with_shared(self, x: Array, routed: Array, numerics: Numerics) -> Array:
        share = jax.nn.sigmoid(self.shared_expert_gate(x, replace(numerics, dtype="float32")))
        return routed.sum(1) + addend(share * self.shared_expert(x, numerics), numerics)
