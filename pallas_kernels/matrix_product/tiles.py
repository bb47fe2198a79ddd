"""These are the tiles of a product. Hopper's were timed; the others are chosen to fit."""

import math
from functools import cache
from typing import NamedTuple

from pallas_kernels.tiles import SIDE, Generation

CORES: dict[Generation, int] = {"ada": 58, "ampere": 108, "hopper": 132}
LEAST_WORK = 2**31
"""A product of fewer multiplications gains less than a launch of Mosaic's costs the host."""
LINE_BYTES = 128
"""A step of Mosaic's product takes so many bytes of each line, or twice as many."""
THIN = 192
"""A tile with fewer lines and columns together would spend much of a short step on its barriers."""
LOAD_COST = 64
"""Loading a line or a column of a tile takes about as long as computing this many of its results."""


class ProductTiles(NamedTuple):
    lines: int
    columns: int
    depth: int
    warps: int
    stages: int


class MosaicProductTiles(NamedTuple):
    threads: int
    """So many warpgroups multiply, with `SIDE` lines each."""
    columns: int

    def step_bytes(self, line_bytes: int) -> int:
        """The size of a step does not change the order of a sum."""
        thin = self.threads * SIDE + self.columns < THIN
        return math.gcd(line_bytes, (1 + thin) * LINE_BYTES)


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
# Three warpgroups have fewer registers each.
_MOSAIC = [
    MosaicProductTiles(threads, columns)
    for threads in (1, 2, 3)
    for columns in range(32, 257, 16)
    if threads < 3 or columns <= 192
]


def all_triton_tiles(generation: Generation, element_bytes: int) -> list[ProductTiles]:
    return [ProductTiles(*row) for row in (_HOPPER if generation == "hopper" else _OTHERS)[element_bytes]]


def triton_tiles(generation: Generation, element_bytes: int, lines: int, outputs: int) -> ProductTiles:
    every = all_triton_tiles(generation, element_bytes)
    return min(every, key=lambda tiles: _cost(lines, outputs, tiles.lines, tiles.columns, CORES[generation]))


def mosaic_takes(inputs: int, outputs: int, element_bytes: int) -> bool:
    """Its copies need whole steps of inputs, and results in blocks of at least 32 bytes."""
    return element_bytes <= 2 and inputs * element_bytes % LINE_BYTES == 0 and outputs % 16 == 0 and outputs >= 32


def adds_faster(lines: int, outputs: int) -> bool:
    """At these sizes, cuBLAS often leaves cores idle on the narrow products that are added to the residual stream."""
    if outputs < 5120:
        return lines < 2048
    # At this width cuBLAS is the faster one up to 128 lines.
    return 128 < lines < 2048 or 2048 < lines < 3072


@cache
def mosaic_candidates(lines: int, outputs: int, *, gated: bool) -> list[MosaicProductTiles]:
    """List the tiles that fit a product, fastest first. `outputs` are those of the result."""

    def cost(tiles: MosaicProductTiles) -> float:
        """A step lasts as long as its product or its traffic in shared memory. The factors are fitted to timings."""
        height, width = tiles.threads * SIDE, tiles.columns
        rounds = math.ceil(math.ceil(lines / height) * math.ceil(outputs * (1 + gated) / width) / CORES["hopper"])
        traffic = tiles.threads * (SIDE + width) + height + width
        step = (max(height * width, 28 * traffic) + 7 * (height + width)) * (1.08 if tiles.threads == 1 else 1)
        return rounds * step * (1.1 if lines % height else 1) * (1.05 if width % 32 else 1)

    fitting = [
        one for one in _MOSAIC if one.threads * SIDE <= max(lines, SIDE) and one.columns <= outputs * (1 + gated)
    ]
    return sorted(fitting, key=cost)


def _cost(lines: int, outputs: int, height: int, width: int, at_once: int) -> int:
    """Large tiles load least for what they compute, but may leave cores idle."""
    rounds = math.ceil(math.ceil(lines / height) * math.ceil(outputs / width) / at_once)
    return rounds * (height * width + LOAD_COST * (height + width))
