"""Turn an arrangement of nodes into the integer arrays of a pack."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from omnijax.engine.cache.tree import Node
from omnijax.engine.jobs import KEY_BYTES, Task
from omnijax.engine.planning.arrangement import Arrangement, Chosen
from omnijax.engine.planning.buckets import KEEPS_PER_PACK
from omnijax.engine.planning.wants import Wants, find_wants
from omnijax.engine.rows import Picture
from omnijax.model.pack import IMAGE_TOKEN, NOTHING, Pack, tail_line
from pallas_kernels import KeyRanges, PageTable, chunk_table

_NOTHING = np.array([NOTHING], np.int32)


@dataclass(frozen=True)
class PictureCells:
    """The tokens `cells` of a picture lie in the pack from `place` on."""

    picture: Picture
    cells: slice
    place: int
    node_end: int
    """The node that holds them ends at this place."""
    task: Task


@dataclass(frozen=True)
class Layout:
    pack: Pack
    chosen: Chosen
    places: dict[Node, int]
    pictures: list[PictureCells]
    wants: Wants


class _Stretch(NamedTuple):
    """A stretch is a node's tokens, or padding. Its numbers are those that a token at the pack's start would have."""

    length: int
    position: int = 0
    first: int = 0
    last: int = 0
    position_step: int = 0
    first_step: int = 0


def lay_out(arrangement: Arrangement, bucket: int, *, read_all: bool = False) -> Layout:
    """The only loops are over nodes, and collect a few numbers each. Tokens are handled as arrays."""
    buckets, places = arrangement.buckets, arrangement.places
    pictures: list[PictureCells] = []
    stretches, keys, filled = [], [], 0
    at = np.arange(bucket, dtype=np.int32)
    previous = at - 1
    for node, place in places.items():
        if place > filled:
            stretches.append(_Stretch(place - filled))
            keys.append(bytes(KEY_BYTES * (place - filled)))
        stretches.append(_describe(arrangement, node, place, pictures))
        keys.append(node.keys)
        previous[place], filled = _before(arrangement, node), place + node.end - node.start
    table = np.array([*stretches, _Stretch(bucket - filled)], np.int32).T
    numbers = table[1:].repeat(table[0], axis=1)
    numbers[:2] += numbers[3:] * at
    (position, first, last, *_), (tokens, reads) = numbers, np.zeros((2, bucket), np.int32)
    tokens[:filled] = np.maximum(np.frombuffer(b"".join(keys), np.int64), IMAGE_TOKEN)
    positions = position[:, None].repeat(3, axis=1)
    for part in pictures:
        _place_picture(positions, part)
    page_places = np.full(bucket, NOTHING, np.int32)
    for node, kept in arrangement.reservation.places.items():
        if node in places:
            page_places[places[node] : places[node] + len(kept)] = kept

    wants = find_wants(places, read_all=read_all)
    reads[: len(wants.places)] = wants.places
    chunks = chunk_table(arrangement.segments, chunk_size=buckets.chunk_size, capacity=buckets.chunk_capacity(bucket))
    tail_slots, tail_ends = np.full((2, KEEPS_PER_PACK), NOTHING, np.int32)
    for line, node in enumerate(arrangement.reservation.kept):
        tail_slots[line], tail_ends[line] = arrangement.reservation.prefixes[node].slot, places[node] + len(node) - 1
    history = _history(previous, tail_ends, arrangement.config.conv_reach)
    pack = Pack(
        tokens=tokens,
        positions=positions,
        ranges=KeyRanges(first, last),
        pages=_page_table(arrangement),
        page_places=page_places,
        chunks=replace(chunks, subtree_end=last) if buckets.forked_chunks else chunks,
        history=history[:bucket],
        tail_slots=tail_slots,
        tail_history=history[bucket:],
        reads=reads,
        read_count=np.array(len(wants.places), np.int32),
    )
    return Layout(pack, arrangement.chosen, places, pictures, wants)


def _describe(arrangement: Arrangement, node: Node, place: int, pictures: list[PictureCells]) -> _Stretch:
    """The parts of pictures in the node are added to `pictures`."""
    task, position = arrangement.chosen[node], node.start
    for start, picture in task.row.pictures:
        end = start + picture.token_count
        if end <= node.start:
            position -= _positions_saved(picture)
        elif start < node.end:
            low, high = max(start, node.start), min(end, node.end)
            end_place = place + node.end - node.start
            cells = slice(low - start, high - start)
            pictures.append(PictureCells(picture, cells, place + low - node.start, end_place, task))
    first, step = (place, 0) if node.bidirectional else (0, 1)
    return _Stretch(node.end - node.start, position - place, first, arrangement.subtree_ends[node], 1, step)


def _before(arrangement: Arrangement, node: Node) -> int:
    """Name the token before the node's first, as `Pack.history` does."""
    parent, reach = node.parent, arrangement.config.conv_reach
    assert parent
    if parent in arrangement.places:
        return arrangement.places[parent] + parent.end - parent.start - 1
    return tail_line(parent.prefix.slot, reach - 1, reach) if parent.prefix and reach else NOTHING


def _positions_saved(picture: Picture) -> int:
    """A picture takes only as many positions as its longer side has cells."""
    return picture.token_count - max(picture.cells)


def _place_picture(positions: Int[np.ndarray, "tokens 3"], part: PictureCells) -> None:
    """Turn the positions that the cells have as text into a grid, and move up the rest of their node."""
    cells = np.arange(part.cells.start, part.cells.stop)
    down, across = np.divmod(cells, part.picture.cells[1])
    end = part.place + len(cells)
    positions[part.place : end] += np.stack([0 * down, down, across], axis=1) - cells[:, None]
    positions[end : part.node_end] -= _positions_saved(part.picture)


def _page_table(arrangement: Arrangement) -> PageTable:
    table = PageTable(*np.zeros((4, arrangement.buckets.listed_pages), np.int32))
    listed = 0
    for source in arrangement.sources:
        if prefix := source.prefix:
            roots, entries = arrangement.children[source], slice(listed, listed + len(prefix.pages))
            columns = prefix.pages, prefix.lengths, arrangement.places[roots[0]], arrangement.subtree_ends[roots[-1]]
            for column, values in zip(table, columns, strict=True):
                np.asarray(column)[entries] = values
            listed = entries.stop
    return table


def _history(
    previous: Int[np.ndarray, " tokens"], tail_ends: Int[np.ndarray, " kept"], reach: int
) -> Int[np.ndarray, "lines reach"]:
    """Follow the ancestors of each token and then of each tail, through the pack and on through a stored tail."""
    # A negative name counts from the end of this table, where each stored line leads to the one before it.
    earlier = np.concatenate([previous, np.arange(previous.min() + 1, 0, dtype=np.int32), _NOTHING])
    history, names = np.empty((reach, len(previous) + len(tail_ends)), np.int32), np.concatenate([previous, tail_ends])
    for column in reversed(range(reach)):
        history[column] = names
        names = earlier.take(names) if column else names
    return history.T
