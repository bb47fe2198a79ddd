"""These types describe the heads that attention takes, and where their keys and values are kept."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from pallas_kernels.tables import Table


class Heads(NamedTuple):
    """A projection's columns are the query heads, then the key heads, and then as many value heads."""

    heads: int
    kv_heads: int
    size: int
    query_stride: int
    """The query heads begin this many columns apart, since each may be followed by its gate."""

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.kv_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.heads * self.query_stride, self.kv_heads * self.size, self.kv_heads * self.size


class Pools(NamedTuple):
    keys: Float[Array, "pages 64 kv_heads size"]
    values: Float[Array, "pages 64 kv_heads size"]
    places: Int[Table, " tokens"]
    """A token that is kept has `page * PAGE_SIZE + offset` here, and any other a negative number."""


Rotated = tuple[
    Float[Array, "tokens heads size"],
    Float[Array, "tokens kv_heads size"],
    Float[Array, "tokens kv_heads size"],
    Pools | None,
]
