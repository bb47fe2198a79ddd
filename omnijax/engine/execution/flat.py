"""Put trees of arrays into the forms that cost a call least."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels.tables import Table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """Modules are flattened once, since walking them on every call would cost more than a short pack does on a GPU."""

    leaves: list[Array]
    structure: Any = field(metadata={"static": True})
    vectors: tuple[tuple[int, int], ...] = field(default=(), metadata={"static": True})
    """The last leaf holds these vectors end to end, if there are any. Each is given by its index and its size."""

    @classmethod
    def of(cls, modules: Any) -> "Flat":
        return cls(*jax.tree.flatten(modules))

    @classmethod
    def each(cls, parts: Iterable[Any]) -> list["Flat"]:
        """A call compares each structure with the compiled one, which is quick only if equal ones are one object."""
        flats = [cls.of(part) for part in parts]
        kinds = {flat.structure: flat.structure for flat in flats}
        return [cls(flat.leaves, kinds[flat.structure]) for flat in flats]

    def with_vectors_joined(self, but: Iterable[Array] = ()) -> "Flat":
        """Each array costs a call about 5 µs, and half of a model's arrays are tiny norms and biases."""
        apart = set(map(id, but))
        leaves = ((index, leaf) for index, leaf in enumerate(self.leaves) if id(leaf) not in apart)
        small = {index: leaf for index, leaf in leaves if leaf.ndim == 1 and leaf.dtype == np.float32}
        if not small:
            return self
        joined = jax.device_put(np.concatenate(jax.device_get([*small.values()])))
        others = [leaf for index, leaf in enumerate(self.leaves) if index not in small]
        return Flat([*others, joined], self.structure, tuple((index, len(leaf)) for index, leaf in small.items()))

    def modules(self) -> Any:
        leaves, start = list(self.leaves), 0
        for index, size in self.vectors:
            leaves.insert(index, lax.slice_in_dim(leaves[-1], start, start + size))
            start += size
        return jax.tree.unflatten(self.structure, leaves[:-1] if self.vectors else leaves)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integers:
    """A tree of integer tables travels as one buffer, so that it crosses to the device in one copy."""

    buffer: Int[Table, " integers"]
    structure: Any = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tables: Any) -> "Integers":
        leaves, structure = jax.tree.flatten(tables)
        return cls(np.concatenate(leaves, axis=None, dtype=np.int32), structure, tuple(leaf.shape for leaf in leaves))

    def tables(self) -> Any:
        parts = jnp.split(self.buffer, list(accumulate(map(math.prod, self.shapes)))[:-1])
        return jax.tree.unflatten(self.structure, map(jnp.reshape, parts, self.shapes))
