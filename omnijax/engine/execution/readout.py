"""Bring a pack's numbers to the host. Nothing here waits for the device until `Pending.fetch`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from omnijax.engine.execution.compiling import COMPILER_OPTIONS
from omnijax.engine.execution.logits import log_normalisers, picked_logits
from omnijax.engine.execution.programs import Readout
from omnijax.engine.execution.seal import has_arrived, new_stamp, unsealed
from omnijax.engine.jobs import ROW_STRIDE
from omnijax.engine.planning.wants import Numbers, Wants
from omnijax.engine.tuning import Tuning
from omnijax.errors import InferenceError
from omnijax.model.numerics import Numerics
from pallas_kernels.tables import Table

SENT_WITH_PASS = 16
TILE = 256
"""What does not fit the pass's own readout follows it in programs of one size."""
NOT_FINITE = "the model's result is not finite; the weights may be damaged, or need --dtype float32"


@dataclass(frozen=True)
class Pending:
    """These are the numbers of a pack that may still be running."""

    wants: Wants
    readout: Readout
    from_pass: Any
    hidden: list[Float[Array, "tile width"]]
    logits: list[Float[Array, " tile"]]
    normalisers: list[Float[Array, " _"]]
    scores: Sequence[Float[Array, " padded_items"]] = ()

    def is_ready(self) -> bool:
        return has_arrived(self.from_pass, self.readout.stamp)

    def fetch(self) -> Numbers:
        wants, picks = self.wants, len(self.readout.pick_lines)
        first = unsealed(self.from_pass, self.readout.stamp)
        if not first[0]:
            raise InferenceError(NOT_FINITE)
        return Numbers(
            _joined(first[1 + picks :].reshape(SENT_WITH_PASS, -1), self.hidden)[: len(wants.sent)],
            _joined(first[1 : 1 + picks], self.logits)[: len(wants.picks)],
            _joined(first[:0], self.normalisers)[: len(wants.normalised)],
            [np.asarray(scores) for scores in self.scores],
        )


def first_readout(wants: Wants, bucket: int, numerics: Numerics) -> Readout:
    """A pass in tiles picks nothing, because a pick's bits must not depend on the program that computes it."""
    size = 0 if numerics.tiled else max(bucket, TILE)
    pick_lines, pick_tokens = np.divmod(_padded(wants.picks, size), ROW_STRIDE)
    return Readout(_padded(wants.sent, SENT_WITH_PASS), pick_lines, pick_tokens, new_stamp())


def follow_pass(
    wants: Wants,
    readout: Readout,
    from_pass: Int[Array, " words"],
    lines: Float[Array, "lines width"],
    table: Float[Array, "vocabulary width"],
    numerics: Numerics,
    tuning: Tuning,
) -> Pending:
    """Queue the rest of the readout behind the pass, and the copies to the host behind that."""
    hidden = [_take(lines, _narrow(tile)) for tile in _tiles(wants.sent[SENT_WITH_PASS:], TILE)]
    logits = [
        _pick(table, lines, _narrow(np.divmod(tile, ROW_STRIDE)), numerics)
        for tile in _tiles(wants.picks[len(readout.pick_lines) :], TILE)
    ]
    normalisers = [
        _normalise(table, lines, _narrow(tile), numerics, tuning.vocabulary_block)
        for tile in _tiles(wants.normalised, tuning.normaliser_lines)
    ]
    for array in (from_pass, *hidden, *logits, *normalisers):
        if array.sharding.memory_kind != "pinned_host":
            array.copy_to_host_async()
    return Pending(wants, readout, from_pass, hidden, logits, normalisers)


@jax.jit
def _take(lines: Float[Array, "lines width"], at: Int[Table, " tile"]) -> Float[Array, "tile width"]:
    # What follows then compiles the same whatever the lines are taken from, as exact mode needs.
    return lax.optimization_barrier(lines[at])


@partial(jax.jit, static_argnames="numerics", compiler_options=COMPILER_OPTIONS)
def _pick(table: Array, lines: Array, picks: Int[Table, "2 tile"], numerics: Numerics) -> Float[Array, " tile"]:
    return picked_logits(table, _take(lines, picks[0]), picks[1], numerics)


@partial(jax.jit, static_argnames=("numerics", "block"), compiler_options=COMPILER_OPTIONS)
def _normalise(table: Array, lines: Array, at: Array, numerics: Numerics, block: int) -> Float[Array, " tile"]:
    return log_normalisers(table, _take(lines, at), numerics, block)


def _tiles(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (_padded(values[start:], size) for start in range(0, len(values), size))


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros(size, np.int64)
    result[: len(values)] = values[:size]
    return result


_narrow = partial(np.array, dtype=np.int32)


def _joined(first: np.ndarray, rest: list[Array]) -> np.ndarray:
    return np.concatenate([first, *map(np.asarray, rest)]) if rest else first
