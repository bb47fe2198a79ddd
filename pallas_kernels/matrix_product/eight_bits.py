"""Round a matrix to 8-bit integers, with one scale for each line.

A few channels of a model's activations are far larger than the rest, and would leave those almost no steps. So both
operands of a product are first turned by a Hadamard matrix, which spreads each channel over its group and keeps their
product.
"""

import math
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.matrix_product.operands import Scaled

LARGEST = 127
GROUP = 64
"""So many channels are turned together. Stored checkpoints depend on it."""


def scaled_weight(weight: Float[Array, "inputs outputs"]) -> Scaled:
    values, scales = rounded(turned(weight.T.astype(jnp.float32)))
    # Turning both operands multiplies their product by the size of a group.
    return Scaled(values, scales / math.gcd(len(weight), GROUP))


def hadamard(size: int) -> np.ndarray:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1), np.ones((1, 1)))


def turned(x: Float[Array, "lines inputs"]) -> Float[Array, "lines inputs"]:
    group, precision = math.gcd(x.shape[1], GROUP), lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    signs = jnp.asarray(hadamard(group), x.dtype)
    return jnp.dot(x.reshape(-1, group), signs, precision=precision, preferred_element_type=jnp.float32).reshape(
        x.shape
    )


def magnitudes(x: Float[Array, "lines inputs"]) -> Int[Array, "lines inputs"]:
    """These bits sort as the absolute values do, with NaN the largest. A maximum of floats may pass a NaN over."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def rounded(x: Float[Array, "lines inputs"]) -> Scaled:
    """A line that is not finite gets a scale that is not, so the fault still shows in the product."""
    scales = lax.bitcast_convert_type(magnitudes(x).max(axis=1), jnp.float32) / LARGEST
    return Scaled(jnp.round(x / jnp.where(scales > 0, scales, 1)[:, None]).astype(jnp.int8), scales)
