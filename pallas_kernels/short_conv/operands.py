"""These types describe what the short convolution reads, and the heads that it writes."""

from typing import NamedTuple

from jaxtyping import Float, Int

from pallas_kernels.tables import Table

NO_LINE = -1
UNIT_EPS = 1e-6


class Past(NamedTuple):
    """The past names the lines that come before each token in its own row."""

    history: Int[Table, "tokens reach"]
    """Oldest first. Each is a place in the pack, `NO_LINE` for zeros, or `NO_LINE - 1 - n` for stored line `n`."""
    stored: Float[Table, "lines channels"]
    first_stored: Int[Table, " 1"]
    """Stored lines are counted from here, so that all layers can share one pool and one history."""


class Tails(NamedTuple):
    """These lines of the pack's past are copied to stored lines, none of which the pack reads."""

    sources: Int[Table, " kept"]
    """Each is named as in `Past.history`."""
    targets: Int[Table, " kept"]
    """Each is counted from `Past.first_stored`, or is `NO_LINE` for nothing."""


class Heads(NamedTuple):
    """The channels are the query heads, as many key heads, and then the value heads."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_heads * self.value_size
