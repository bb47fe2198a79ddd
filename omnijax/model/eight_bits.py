"""With `--quantize`, a matrix is held in 8-bit integers, with one scale for each output."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_kernels.matrix_product.eight_bits import scaled_weight
from pallas_kernels.matrix_product.operands import Scaled

quantized = jax.jit(scaled_weight, compiler_options={"xla_gpu_autotune_level": 0})


class EightBits(nnx.Module):
    """This stands in for a `Linear`'s weight."""

    def __init__(self, inputs: int, outputs: int) -> None:
        """The arrays are abstract until they are loaded."""
        self.values: Any = nnx.Param(jax.ShapeDtypeStruct((outputs, inputs), jnp.int8))
        self.scales: Any = nnx.Param(jax.ShapeDtypeStruct((outputs,), jnp.float32))

    @classmethod
    def of(cls, weight: Scaled) -> "EightBits":
        made = cls(*weight.values.shape[::-1])
        made.values, made.scales = map(nnx.Param, weight)
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        """This is the shape of the weight that it stands in for."""
        return self.values.shape[::-1]

    def operand(self) -> Scaled:
        return Scaled(self.values[...], self.scales[...])
