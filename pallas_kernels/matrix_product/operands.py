"""A product's weight is a plain `[inputs, outputs]` array, or one of these, which have a line for each output."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int8


class Transposed(NamedTuple):
    """Mosaic's kernel can cut such a matrix into tiles of almost any width, and so give every core the same share."""

    values: Float[Array, "outputs inputs"]


class Scaled(NamedTuple):
    """Each line is in 8 bits, with a scale of its own. The tensor cores take integers only in this order."""

    values: Int8[Array, "lines inputs"]
    scales: Float[Array, " lines"]


Weight = Float[Array, "inputs outputs"] | Transposed | Scaled


def shape_of(weight: Any) -> tuple[int, int]:
    """Give the inputs and the outputs."""
    return weight.values.shape[::-1] if isinstance(weight, Transposed | Scaled) else weight.shape


def outputs_of(weight: Any) -> int:
    return shape_of(weight)[1]


def dtype_of(weight: Any) -> Any:
    return (weight.values if isinstance(weight, Transposed | Scaled) else weight).dtype


def plain(weight: Float[Array, "inputs outputs"] | Transposed) -> Float[Array, "inputs outputs"]:
    """XLA gives its own products a transposed matrix as it is, without a copy."""
    return weight.values.T if isinstance(weight, Transposed) else weight
