"""These arrays stay on the device from one pack to the next."""

import ctypes
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array, Float

from omnijax.model.config import DecoderConfig
from omnijax.model.numerics import Numerics
from omnijax.model.pack import Store, store_shapes, store_shardings
from omnijax.model.sharding import WHOLE, split_along
from pallas_kernels.tables import PAGE_SIZE


class Memory(NamedTuple):
    store: Store
    lines: Float[Array, "lines width"]
    """It holds pictures' tokens before a pass, the residual stream between its blocks, and its reads after it."""


def memory_shapes(config: DecoderConfig, numerics: Numerics, *, pages: int, slots: int, lines: int) -> Any:
    """Give a `Memory` with shapes in place of arrays."""
    shapes = store_shapes(config, numerics.activation_dtype, pages=pages, slots=slots, devices=numerics.devices)
    parts: list[Any] = [*shapes, jax.ShapeDtypeStruct((lines, config.width), jnp.float32)]
    whole = _everywhere(numerics)
    shardings = [*store_shardings(numerics.mesh, shapes), whole] if numerics.mesh else [whole] * len(parts)
    parts = [part.update(sharding=sharding) for part, sharding in zip(parts, shardings, strict=True)]
    return Memory(Store(*parts[:-1]), parts[-1])


def hidden_pages_shape(width: int, numerics: Numerics, *, pages: int) -> jax.ShapeDtypeStruct:
    """A model with a row head keeps the final hidden state of each stored token in this array."""
    shape = (pages * PAGE_SIZE, width)
    sharding = split_along(numerics.mesh, shape, 1) if numerics.mesh else _everywhere(numerics)
    return jax.ShapeDtypeStruct(shape, numerics.activation_dtype, sharding=sharding)


def whole_shape(shape: tuple[int, ...], numerics: Numerics) -> jax.ShapeDtypeStruct:
    """Describe a float32 array that every device has whole."""
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=_everywhere(numerics))


def allocate(shapes: Any, numerics: Numerics) -> Any:
    """The arrays are not filled, so that on a CPU the parts that are never used take no memory."""
    shardings = jax.tree.map(lambda part: part.sharding, shapes)
    if jax.default_backend() == "cpu" and not numerics.mesh:  # There, `lax.empty` writes zeros.
        return jax.jit(buffer_callback(lambda context, outputs: None, shapes), out_shardings=shardings)()
    return jax.jit(
        lambda: jax.tree.map(lambda part: lax.empty(part.shape, part.dtype), shapes), out_shardings=shardings
    )()


def scratch_store(config: DecoderConfig, numerics: Numerics, *, forks: int) -> Store:
    """Make a store for a pack that reads no prefix and keeps none."""
    shapes = store_shapes(config, numerics.activation_dtype, pages=0, slots=0, devices=numerics.devices)
    return Store(*(jnp.zeros((min(len(part), forks), *part.shape[1:]), part.dtype) for part in shapes))


def to_devices(arrays: Any, numerics: Numerics) -> Any:
    """Copy the arrays to every device of the mesh."""
    return jax.device_put(arrays, _everywhere(numerics))


def _everywhere(numerics: Numerics) -> Sharding:
    """Even one device is named. `to_host` commits a pass's results to it, and jax compiles those apart from others."""
    return NamedSharding(numerics.mesh, WHOLE) if numerics.mesh else jax.device_put(0).sharding


def pinned_sharding() -> Sharding:
    return jax.device_put(0).sharding.with_memory_kind("pinned_host")


def host_view(pinned: Array) -> np.ndarray:
    """jax cannot write to an array in place, or read one that is not ready. The view lasts as long as `pinned` does."""
    memory = (ctypes.c_char * pinned.nbytes).from_address(pinned.unsafe_buffer_pointer())
    return np.frombuffer(memoryview(memory), pinned.dtype)


def to_host(array: Array) -> Array:
    """Have a program write its result to the host itself. Fetching it afterwards would pass through three threads."""
    return jax.device_put(array, jax.memory.Space.Host)
