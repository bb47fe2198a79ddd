"""Layers are built from these linear maps and MLP. Attribute names are those of the published checkpoints."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omnijax.model.eight_bits import EightBits
from omnijax.model.numerics import FLOAT32, Numerics, kernel_products, product
from pallas_kernels.matrix_product.api import gates_faster
from pallas_kernels.matrix_product.eight_bits import Scaled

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

    def __call__(self, x: Float[Array, "lines inputs"], numerics: Numerics) -> Float[Array, "lines outputs"]:
        return product(product(x, self.down[...], numerics) * self.scale, self.up[...], numerics)


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.outputs = outputs
        self.weight: Any = random_weight((inputs, outputs), dtype, rngs)
        """This is a parameter or an `EightBits`, and None while a `SharedInput` has joined it with others."""
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None
        self.lora: Lora | None = nnx.data(None)

    def matrix(self) -> Float[Array, "inputs outputs"]:
        return self.weight[...]

    def operand(self) -> Float[Array, "inputs outputs"] | Scaled:
        return self.weight.operand() if isinstance(self.weight, EightBits) else self.matrix()

    def __call__(self, x: Float[Array, "lines inputs"], numerics: Numerics = FLOAT32) -> Float[Array, "lines outputs"]:
        [y] = _products(x, [self], numerics, jnp.float32)
        return self.finish(y, x, numerics)

    def added_to(
        self, stream: Float[Array, "lines outputs"], x: Float[Array, "lines inputs"], numerics: Numerics
    ) -> Float[Array, "lines outputs"]:
        """XLA fuses this sum into its own products, and a kernel has to be given it."""
        if isinstance(self.weight, EightBits) or numerics.ordered:
            return self.finish(kernel_products(x, [self.operand()], numerics, jnp.float32, onto=stream)[0], x, numerics)
        return stream + self(x, numerics)

    def finish(self, y: Array, x: Array, numerics: Numerics) -> Float[Array, "lines outputs"]:
        """Add the adapter's update and the bias to `y`, the product of `x` and the weight."""
        if self.lora is not None:
            y += self.lora(x, numerics)
        return y if self.bias is None else y + self.bias[...]


def _products(x: Array, linears: Sequence[Linear], numerics: Numerics, dtype: DTypeLike) -> list[Array]:
    """`x` is rounded once for all the weights in 8 bits."""
    narrow = [linear.weight.operand() for linear in linears if isinstance(linear.weight, EightBits)]
    results = iter(kernel_products(x, narrow, numerics, dtype) if narrow else [])
    return [
        next(results) if isinstance(linear.weight, EightBits) else product(x, linear.matrix(), numerics, dtype)
        for linear in linears
    ]


class SharedInput(nnx.Module):
    """The first linear maps of such a module all read one input, so their weights can be joined into one matrix."""

    PROJECTIONS: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        self.joined: nnx.Param | None = nnx.data(None)
        """While it is set, the projections have no weights of their own."""

    def projections(self) -> list[Linear]:
        return [getattr(self, name) for name in self.PROJECTIONS]

    def join(self, matrix: Float[Array, "inputs outputs"]) -> None:
        """Take `matrix`, the projections' weights side by side, in their place."""
        self.joined = nnx.Param(matrix)
        for part in self.projections():
            part.weight = None

    def split(self, matrices: Sequence[Float[Array, "inputs _"]]) -> None:
        """Undo `join`."""
        for part, matrix in zip(self.projections(), matrices, strict=True):
            part.weight = nnx.Param(matrix)
        self.joined = None

    @property
    def adapted(self) -> bool:
        return any(part.lora is not None for part in self.projections())

    def project(
        self, x: Float[Array, "lines width"], numerics: Numerics, dtype: DTypeLike, *, uncut: bool = False
    ) -> list[Array]:
        """With `uncut`, the first result may be all of them side by side, which spares a kernel a copy."""
        parts = self.projections()
        if self.joined is None:
            products = _products(x, parts, numerics, dtype)
        else:
            whole = product(x, self.joined[...], numerics, dtype)
            bounds = pairwise(accumulate((part.outputs for part in parts), initial=0))
            products = [whole[:, start:end] for start, end in bounds]
            if uncut and not self.adapted:
                products[0] = whole
        return [part.finish(y, x, numerics).astype(dtype) for part, y in zip(parts, products, strict=True)]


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
        return self.down_proj(self.inner(x, numerics), numerics)

    def inner(self, x: Float[Array, "lines width"], numerics: Numerics) -> Float[Array, "lines inner"]:
        joined, kernels = self.joined, numerics.unsplit_kernels
        faster = joined is not None and numerics.dtype == "bfloat16" and gates_faster(len(x), joined[...], kernels)
        if (faster or numerics.ordered or isinstance(self.gate_proj.weight, EightBits)) and not self.adapted:
            weights = [part.operand() for part in self.projections()] if joined is None else [joined[...]]
            return kernel_products(x, weights, numerics, numerics.dtype, gated=True)[0]
        gate, up = (part.astype(jnp.float32) for part in self.project(x, numerics, numerics.activation_dtype))
        return jax.nn.silu(gate) * up


def cos_sin_of(angles: Float[Array, "tokens pairs"]) -> Float[Array, "tokens 2 pairs"]:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
