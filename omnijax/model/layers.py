"""Layers are built from these linear maps and MLP. Attribute names are those of the published checkpoints."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.matrices import held, operand_of
from omnijax.model.norms import Normed, RMSNorm
from omnijax.model.numerics import FLOAT32, Numerics, kernel_products, product
from pallas_kernels.matrix_product.api import beats_the_library
from pallas_kernels.matrix_product.operands import Scaled, Weight, plain

INITIAL_SCALE = 0.02


def random_weight(shape: tuple[int, ...], dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param((rngs.params.normal(shape) * INITIAL_SCALE).astype(dtype))


class LoraParam(nnx.Param):
    """This type tells an adapter's parameters from its base's."""


class Lora(nnx.Module):
    """A LoRA is a low-rank update, kept apart from the weight that it adapts."""

    def __init__(self, down: Float[Array, "inputs rank"], up: Float[Array, "rank outputs"], scale: float) -> None:
        self.down = LoraParam(down)
        self.up = LoraParam(up)
        self.scale = scale

    def __call__(
        self, x: Float[Array, "lines inputs"], numerics: Numerics, operands: DTypeLike, result: DTypeLike
    ) -> Float[Array, "lines outputs"]:
        down, up = (part[...].astype(operands) for part in (self.down, self.up))
        return product(product(x, down, numerics) * self.scale, up, numerics, result)


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.outputs = outputs
        self.weight: Any = random_weight((inputs, outputs), dtype, rngs)
        """This is a matrix of any kind, and None while a `SharedInput` has joined it with others."""
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None
        self.lora: Lora | None = nnx.data(None)

    def matrix(self) -> Float[Array, "inputs outputs"]:
        weight = self.operand()
        assert not isinstance(weight, Scaled), "only the kernel multiplies in 8 bits"
        return plain(weight)

    def operand(self) -> Weight:
        return operand_of(self.weight)

    def __call__(self, x: Float[Array, "lines inputs"], numerics: Numerics = FLOAT32) -> Float[Array, "lines outputs"]:
        [y] = _products(Normed(x), [self.operand()], numerics, jnp.float32)
        return self.finish(y, x, numerics)

    def added_to(
        self, stream: Float[Array, "lines outputs"], x: Float[Array, "lines inputs"], numerics: Numerics
    ) -> Float[Array, "lines outputs"]:
        """XLA fuses this sum into its own products, and a kernel has to be given it."""
        if _needs_the_kernel(len(x), self.operand(), numerics, gated=False):
            return self.finish(kernel_products(x, [self.operand()], numerics, jnp.float32, onto=stream)[0], x, numerics)
        return self.finish(stream + product(x, self.matrix(), numerics), x, numerics)

    def lora_dtype(self, numerics: Numerics) -> DTypeLike:
        """A GPU would take about as long over a float32 LoRA as over the whole base."""
        return numerics.activation_dtype

    def finish(self, y: Array, x: Array, numerics: Numerics) -> Float[Array, "lines outputs"]:
        """Add the adapter's update and the bias to `y`, the product of `x` and the weight."""
        if self.lora is not None:
            y += self.lora(x, numerics, self.lora_dtype(numerics), y.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def _needs_the_kernel(lines: int, weight: Weight, numerics: Numerics, *, gated: bool) -> bool:
    if isinstance(weight, Scaled) or numerics.ordered:
        return True
    return numerics.dtype == "bfloat16" and beats_the_library(lines, weight, numerics.unsplit_kernels, gated=gated)


def _products(x: Normed, weights: Sequence[Weight], numerics: Numerics, dtype: DTypeLike) -> list[Array]:
    """`x` is rounded once for all the weights in 8 bits."""
    narrow = [weight for weight in weights if isinstance(weight, Scaled)]
    results = iter(kernel_products(x.wide, narrow, numerics, dtype, narrow=x.narrow) if narrow else [])
    return [
        next(results) if isinstance(weight, Scaled) else product(x.wide, weight, numerics, dtype) for weight in weights
    ]


class Projected(NamedTuple):
    parts: list[Float[Array, "lines _"]]
    whole: Float[Array, "lines outputs"] | None
    """This holds the parts that one product gave, side by side. A kernel that reads it is spared their copies."""


class SharedInput(nnx.Module):
    """The first linear maps of such a module all read one input, so their weights can be joined into one matrix."""

    PROJECTIONS: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        self.joined: Any = nnx.data(None)
        """While it is set, the projections that are `alike` have no weights of their own."""

    def projections(self) -> list[Linear]:
        return [getattr(self, name) for name in self.PROJECTIONS]

    def alike(self) -> list[Linear]:
        """List the leading projections whose weights are of one kind. In 8 bits, the last may have stayed wide."""
        parts = self.projections()
        return [*takewhile(lambda part: type(part.weight) is type(parts[0].weight), parts)]

    def join(self, matrix: Weight) -> None:
        """Take `matrix`, the weights of those that are `alike` side by side, in their place."""
        self.joined = held(matrix)
        for part in self.alike():
            part.weight = None

    def split(self, matrices: Sequence[Float[Array, "inputs _"] | Scaled]) -> None:
        """Undo `join`."""
        for part, matrix in zip(self.alike(), matrices, strict=True):
            part.weight = held(matrix)
        self.joined = None

    def operands(self) -> list[Weight]:
        weights = self.joined, *(part.weight for part in self.projections())
        return [operand_of(weight) for weight in weights if weight is not None]

    @property
    def adapted(self) -> bool:
        return any(part.lora is not None for part in self.projections())

    def normed(self, norm: RMSNorm, x: Float[Array, "lines width"], numerics: Numerics) -> Normed:
        """Give `x` through `norm`, in the forms that these projections read."""
        narrow = [isinstance(weight, Scaled) for weight in self.operands()]
        return norm.for_products(x, numerics, narrow=any(narrow), wide=self.adapted or not all(narrow))

    def project(self, x: Normed, numerics: Numerics, dtype: DTypeLike) -> Projected:
        products, whole = _products(x, self.operands(), numerics, dtype), None
        if self.joined is not None:
            whole, bounds = products[0], pairwise(accumulate((part.outputs for part in self.alike()), initial=0))
            products[:1] = [whole[:, start:end] for start, end in bounds]
        pairs = zip(self.projections(), products, strict=True)
        finished = [part.finish(y, x.wide, numerics).astype(dtype) for part, y in pairs]
        return Projected(finished, None if self.adapted else whole)


class Embedding(nnx.Module):
    """The table has a line for each token. Checkpoints store the output matrix this way too."""

    def __init__(self, lines: int, width: int, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.weight = random_weight((lines, width), dtype, rngs)

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return jnp.take(self.weight[...], ids, axis=0, mode="clip").astype(jnp.float32)


class GatedMLP(SharedInput):
    PROJECTIONS = ("gate_proj", "up_proj")

    def __init__(self, width: int, inner: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, dtype=dtype, rngs=rngs)
        self.up_proj = Linear(width, inner, dtype=dtype, rngs=rngs)
        self.down_proj = Linear(inner, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Float[Array, "lines width"], numerics: Numerics) -> Float[Array, "lines width"]:
        return self.down_proj(self.inner(Normed(x), numerics), numerics)

    def inner(self, x: Normed, numerics: Numerics) -> Float[Array, "lines inner"]:
        weights = self.operands()
        if _needs_the_kernel(len(x.wide), weights[0], numerics, gated=True) and not self.adapted:
            return kernel_products(x.wide, weights, numerics, numerics.dtype, gated=True, narrow=x.narrow)[0]
        gate, up = (part.astype(jnp.float32) for part in self.project(x, numerics, numerics.activation_dtype).parts)
        return jax.nn.silu(gate) * up


def cos_sin_of(angles: Float[Array, "tokens pairs"]) -> Float[Array, "tokens 2 pairs"]:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
