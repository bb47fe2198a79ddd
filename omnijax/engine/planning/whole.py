"""Make rows into one pack that starts from nothing, as `prefill` takes it in training and research."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from omnijax.engine.cache.prefixes import Reservation
from omnijax.engine.cache.tree import Forest, Node
from omnijax.engine.jobs import Job, Task
from omnijax.engine.planning.arrangement import Arrangement
from omnijax.engine.planning.buckets import Buckets, grown
from omnijax.engine.planning.layout import Layout, lay_out
from omnijax.engine.rows import Row
from omnijax.model.config import DecoderConfig
from pallas_kernels.tables import count_chunks

FEWEST_SPARE_CHUNKS = 8


@dataclass(frozen=True)
class _Tight(Buckets):
    chunks: int

    @property
    def listed_pages(self) -> int:
        return 1

    def chunk_capacity(self, bucket: int) -> int:
        return self.chunks


@dataclass(frozen=True)
class WholePack:
    layout: Layout
    read_lines: list[Int[np.ndarray, " _"]]
    """Each row's `reads` are at these lines of what `prefill` returns."""
    pick_lines: list[Int[np.ndarray, " _"]]
    """The positions of each row's `picks` are at these lines."""
    token_lines: dict[int, Int[np.ndarray, " _"]]
    """This maps the index of each row that is `scored` to the lines of all its tokens."""


def pack_whole(
    rows: Sequence[Row],
    config: DecoderConfig,
    buckets: Buckets,
    *,
    share: bool = True,
    least_tokens: int = 0,
    least_chunks: int = 0,
) -> WholePack | None:
    """The result is None if the tree breaks a pack's caps: too deep, or too many forks.

    A backward pass takes time or memory for all the room in the chunk table, so that has only a little more than one
    row of the bucket's length needs, unless the tree needs more.
    """
    forest = Forest()
    job = Job(rows, tenant="", width=config.width, cut_step=buckets.cut_step)
    for task in job.tasks:
        forest.insert(None if share else task, task)
    chosen: dict[Node, Task] = {node: task for task in job.tasks for node in forest.path(task)}
    arrangement = Arrangement(chosen, Reservation(), config, buckets)
    if not arrangement.within_caps:
        return None
    bucket = buckets.fitting(max(arrangement.tokens, least_tokens))
    needed = max(count_chunks(arrangement.segments, buckets.chunk_size), least_chunks)
    full = bucket // buckets.chunk_size
    spare = grown(max(FEWEST_SPARE_CHUNKS, full // 4), 4, needed - full)
    arrangement.buckets = _Tight(**vars(buckets), chunks=full + spare)
    layout = lay_out(arrangement, bucket, read_all=any(row.scored for row in rows))
    (own,) = layout.wants.shares
    read_lines, pick_lines = own.read_lines.astype(np.int32), own.pick_lines.astype(np.int32)
    return WholePack(
        layout,
        np.split(read_lines, job.read_bounds[1:-1]),
        np.split(pick_lines, job.pick_bounds[1:-1]),
        {task.index: lines for task, lines in layout.wants.scored},
    )
