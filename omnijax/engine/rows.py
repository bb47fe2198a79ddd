"""What the engine is asked to run, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8


@dataclass(frozen=True, eq=False)
class Picture:
    """An image at the size at which the vision tower sees it."""

    pixels: UInt8[np.ndarray, "height width 3"]
    cells: tuple[int, int]
    """Rows and columns of the grid of tokens that it becomes."""
    digest: bytes
    """Equal only where pixels and size are."""

    @property
    def token_count(self) -> int:
        return self.cells[0] * self.cells[1]


@dataclass(frozen=True, eq=False)
class Row:
    """One whole token sequence. The planner finds what it shares with others."""

    tokens: Int[np.ndarray, " tokens"]
    reads: tuple[int, ...] = ()
    """Positions whose hidden state, after the final norm, is wanted."""
    picks: tuple[tuple[int, int], ...] = ()
    """(position, token id): the output logit of that token there is wanted."""
    normalise: bool = False
    """Whether picks are log-probabilities, which costs a pass over the vocabulary for each position."""
    spans: tuple[int, ...] = ()
    """The ends of bidirectional spans, which follow each other from the row's start. What comes after is causal."""
    pictures: tuple[tuple[int, Picture], ...] = ()
    """(position of its first token, picture), in order."""
    keep_at: tuple[int, ...] = ()
    """Lengths of the prefixes that later requests are likely to start with: the system turn, the state."""
    adapter: str | None = None
    remember: bool = False
    """Whether the same row is likely to come again whole, so that its reads are worth keeping."""


class Reads(NamedTuple):
    """One row's results, in float32. They are NumPy arrays when serving, and tracers when training."""

    hidden: Float[np.ndarray | jax.Array, "reads width"]
    picks: Float[np.ndarray | jax.Array, " picks"]
