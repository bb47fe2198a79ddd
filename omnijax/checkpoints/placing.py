"""From a host array to a parameter on the device. Every array that is loaded passes through `place`."""

import math

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from omnijax.model.sharding import weight_sharding

ALIGNMENT = 64
STRIP = 64


def place(name: str, values: np.ndarray, dtype: DTypeLike, mesh: Mesh | None = None) -> jax.Array:
    """`name` is the parameter's path, such as `decoder.layers.0.mlp.up_proj.weight`; `values` may be any view."""
    if mesh:
        sharding = weight_sharding(mesh, name, values.shape)
        parts = jax.make_array_from_callback(values.shape, sharding, lambda at: _laid_out(values[at], np.dtype(dtype)))
        return parts.block_until_ready()
    # Wait, or a fast disk would pile up host copies ahead of a slow transfer.
    return jax.device_put(_laid_out(values, np.dtype(dtype)), may_alias=True).block_until_ready()


def _laid_out(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A row-major copy, aligned so that a CPU device adopts it instead of copying it again."""
    size = math.prod(values.shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + size].view(dtype).reshape(values.shape)
    if values.ndim != 2 or values.flags.c_contiguous:
        copy[...] = values
        return copy
    # A transpose. In strips it stays in the processor's cache, and NumPy moves integers faster than bfloat16.
    bits = np.dtype(f"u{dtype.itemsize}")
    for column in range(0, values.shape[1], STRIP):
        strip = values[:, column : column + STRIP].astype(dtype, copy=False)
        copy.view(bits)[:, column : column + STRIP] = strip.view(bits)
    return copy
