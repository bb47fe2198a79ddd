"""Run a family's head on the reads that have come back from the device."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np
from flax import nnx

from omnijax.engine.execution.flat import Flat

TILE = 64
SMALL_HEAD = 2**21
"""A head of up to this many parameters runs on the host. On a GPU it would queue behind the next pack."""


class HeadRunner:
    """The server gives this to a family as its `run_head`."""

    def __init__(self, head: nnx.Module | None) -> None:
        self._head, self._lines_meet = Flat.of(head), getattr(head, "lines_meet", False)
        self.is_small = sum(leaf.size for leaf in self._head.leaves) <= SMALL_HEAD
        if self.is_small:
            with suppress(RuntimeError):  # JAX_PLATFORMS leaves out the CPU.
                self._head = jax.device_put(self._head, jax.local_devices(backend="cpu")[0])

    def __call__(self, *arrays: np.ndarray) -> Any:
        """Tiles of one size compile once, and a line's result then never depends on how many others there are."""
        if self._lines_meet:
            return jax.device_get(call_head(self._head, *arrays))
        count, results = len(arrays[0]), []
        for start in range(0, max(count, 1), TILE):
            tiles = [np.zeros((TILE, *array.shape[1:]), array.dtype) for array in arrays]
            for tile, array in zip(tiles, arrays, strict=True):
                tile[: count - start] = array[start : start + TILE]
            results.append(call_head(self._head, *tiles))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *jax.device_get(results))


@jax.jit
def call_head(head: Flat, *arrays: Any) -> Any:
    return head.modules()(*arrays)
