"""These are the tiles of a product. Hopper's were timed; the others are chosen to fit."""

import math
from typing import NamedTuple

from pallas_kernels.tiles import Generation

CORES: dict[Generation, int] = {"ada": 58, "ampere": 108, "hopper": 132}
MOSAIC_LINES = 128
FEWEST_MOSAIC_LINES = {1: 384, 2: 1024}
"""With fewer lines, by bytes an element, Triton's kernel or the GPU's library is as fast."""
LINE_BYTES = 128
"""A step of Mosaic's product takes so many bytes of each line, and a result leaves in pieces of this width."""
LOAD_COST = 64
"""Loading a line or a column of a tile takes about as long as computing this many of its results."""


class ProductTiles(NamedTuple):
    lines: int
    columns: int
    depth: int
    warps: int
    stages: int


class MosaicProductTiles(NamedTuple):
    columns: int
    stages: int


# By bytes an element. All have one depth and at least the tensor cores' 64 lines, so that they sum in one order.
_HOPPER = {
    1: [(128, 128, 128, 4, 3), (64, 64, 128, 4, 8)],
    2: [(128, 128, 64, 4, 3), (64, 64, 64, 4, 8)],
    4: [(64, 64, 32, 4, 3)],
}
_OTHERS = {
    1: [(128, 128, 128, 8, 3), (64, 64, 128, 4, 4)],
    2: [(128, 128, 64, 8, 3), (64, 64, 64, 4, 4)],
    4: [(64, 64, 32, 4, 2)],
}
_MOSAIC = {1: [(256, 4), (160, 5), (128, 6)], 2: [(256, 4)]}


def all_triton_tiles(generation: Generation, element_bytes: int) -> list[ProductTiles]:
    return [ProductTiles(*row) for row in (_HOPPER if generation == "hopper" else _OTHERS)[element_bytes]]


def triton_tiles(generation: Generation, element_bytes: int, lines: int, outputs: int) -> ProductTiles:
    every = all_triton_tiles(generation, element_bytes)
    return min(every, key=lambda tiles: _cost(lines, outputs, tiles.lines, tiles.columns, CORES[generation]))


def mosaic_tiles(
    lines: int, inputs: int, outputs: int, element_bytes: int, result_bytes: int, *, gated: bool
) -> MosaicProductTiles | None:
    """The result is None for a product that Mosaic's kernel does not take, or would not speed up."""
    if element_bytes > 1 + gated or lines < FEWEST_MOSAIC_LINES[element_bytes]:
        return None
    if lines % 64 or inputs * element_bytes % LINE_BYTES:
        return None
    piece = LINE_BYTES // result_bytes * (1 + gated)
    fitting = [MosaicProductTiles(*row) for row in _MOSAIC[element_bytes] if row[0] % piece == outputs % row[0] == 0]
    return min(
        fitting, key=lambda tiles: _cost(lines, outputs, MOSAIC_LINES, tiles.columns, CORES["hopper"]), default=None
    )


def _cost(lines: int, outputs: int, height: int, width: int, at_once: int) -> int:
    """Large tiles load least for what they compute, but may leave cores idle."""
    rounds = math.ceil(math.ceil(lines / height) * math.ceil(outputs / width) / at_once)
    return rounds * (height * width + LOAD_COST * (height + width))
