"""A module holds a matrix as it was published, transposed, or in 8 bits. These turn each into a product's weight."""

from typing import Any

from flax import nnx

from omnijax.model.eight_bits import EightBits
from pallas_kernels.matrix_product.operands import Scaled, Transposed, Weight


class TransposedParam(nnx.Param):
    """This holds a matrix as `[outputs, inputs]`."""


def held(operand: Weight) -> Any:
    """Make the attribute by which a module holds a matrix of any kind."""
    if isinstance(operand, Scaled):
        return EightBits.of(operand)
    return TransposedParam(operand.values) if isinstance(operand, Transposed) else nnx.Param(operand)


def operand_of(weight: Any) -> Weight:
    if isinstance(weight, EightBits):
        return weight.operand()
    return Transposed(weight[...]) if isinstance(weight, TransposedParam) else weight[...]
