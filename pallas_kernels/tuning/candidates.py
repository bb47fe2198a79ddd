"""List the kernels that are tuned, and the tiles that are worth timing for each."""

from pallas_kernels.check.cases import Case
from pallas_kernels.tiles import (
    AttentionTiles,
    Generation,
    MosaicAttentionTiles,
    MosaicScanTiles,
    MosaicSolveTiles,
    ScanTiles,
    SolveTiles,
    TunableTiles,
    built_in_tiles,
    mosaic_takes,
)

TUNED_CASES = (
    Case("delta rule", (128, 128), "float16"),
    Case("attention", (256,), "bfloat16"),
    Case("attention", (128,), "bfloat16"),
    Case("attention", (64,), "float16"),
    Case("attention", (72,), "float16"),
)

_TRITON_ATTENTION = [(64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 2), (128, 64, 8, 3)]
_MOSAIC_ATTENTION = [(1, 64, 2, False), (2, 64, 2, False), (2, 64, 2, True)]
_MOSAIC_SMALL_HEADS = [(2, 64, 4, True), (2, 128, 2, True)]


def built_in(case: Case, generation: Generation, tokens: int) -> TunableTiles:
    return built_in_tiles(generation, *case[:3], tokens)


def attention_candidates(case: Case, generation: Generation) -> list[AttentionTiles | MosaicAttentionTiles]:
    mosaic = _MOSAIC_ATTENTION + _MOSAIC_SMALL_HEADS * (case.sizes[0] <= 128) if _has_mosaic(case, generation) else []
    return [*(AttentionTiles(*row) for row in _TRITON_ATTENTION), *(MosaicAttentionTiles(*row) for row in mosaic)]


def solve_candidates(case: Case, generation: Generation) -> list[SolveTiles | MosaicSolveTiles]:
    """Three of Mosaic's programs fit each of Hopper's 132 cores."""
    return [SolveTiles(4), SolveTiles(8), *map(MosaicSolveTiles, (256, 384, 1024) * _has_mosaic(case, generation))]


def scan_candidates(case: Case, generation: Generation) -> list[ScanTiles | MosaicScanTiles]:
    mosaic = [MosaicScanTiles(128, 2), MosaicScanTiles(256, 2)] * _has_mosaic(case, generation)
    return [ScanTiles(32, 4, 2), ScanTiles(64, 4, 2), ScanTiles(64, 4, 3), *mosaic]


def _has_mosaic(case: Case, generation: Generation) -> bool:
    return generation == "hopper" and mosaic_takes(*case[:3])
