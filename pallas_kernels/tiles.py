"""These are the kinds of tiles, and the built-in ones. Hopper's for 16 bits were timed; the others are chosen to fit.

The kind of its tiles decides which back end runs a kernel.
"""

import re
from typing import Literal, NamedTuple

import jax
from msgspec import Struct

Generation = Literal["ada", "ampere", "hopper"]
"""By shared memory a block: 99 KB (sm_86, sm_89, sm_120, and any GPU that is not known), 163 KB, 227 KB."""

LARGEST_HEAD = 256
LARGEST_DELTA_KEY = 128
LARGEST_CHUNK = 64
MOSAIC_JAX = (0, 11, 2)
SIDE = 64
"""Mosaic's products have this many rows, and a line of this many 16-bit numbers spans the banks of shared memory."""
SHORT_PACK = 1024
LONG_PACK = 1536
"""From this many tokens, blocks of 128 queries fill a Hopper GPU, and read each key half as often."""


class _Tunable(Struct, frozen=True, tag=True, tag_field="kind"):
    """Tiles that can be chosen by timing are stored under the name of their class."""


class AttentionTiles(_Tunable, frozen=True):
    queries: int
    keys: int
    warps: int
    stages: int


class MosaicAttentionTiles(_Tunable, frozen=True):
    threads: int
    """So many warpgroups attend, with 64 queries each."""
    keys: int
    """Where a pack reads stored pages, a tile is one page instead."""
    stages: int
    take_turns: bool


class SolveTiles(_Tunable, frozen=True):
    warps: int


class MosaicSolveTiles(_Tunable, frozen=True):
    programs: int


class ScanTiles(_Tunable, frozen=True):
    columns: int
    """One program carries so many columns of the state."""
    warps: int
    stages: int


class MosaicScanTiles(_Tunable, frozen=True):
    programs: int
    stages: int


class DeltaTiles(_Tunable, frozen=True):
    solve: SolveTiles | MosaicSolveTiles
    scan: ScanTiles | MosaicScanTiles


TunableTiles = AttentionTiles | MosaicAttentionTiles | DeltaTiles


class ConvTiles(NamedTuple):
    tokens: int
    warps: int


class ExpertTiles(NamedTuple):
    columns: int
    depth: int
    """A step of the product takes so many inputs."""
    warps: int
    stages: int


ROTARY_TILES = ConvTiles(8, 2)
CONV_TILES = ConvTiles(16, 4)
MOSAIC_DELTA_TILES = DeltaTiles(MosaicSolveTiles(384), MosaicScanTiles(128, 2))

# (bytes an element, largest head size) -> tiles for Ada, Ampere, Hopper. Exact mode needs sides that divide 64.
_ATTENTION = {
    (2, 64): [(64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)],
    (2, 128): [(64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)],
    (2, 256): [(64, 32, 4, 2), (64, 64, 8, 2), (64, 64, 4, 2)],
    (4, 80): [(64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)],
    (4, 128): [(64, 32, 4, 1), (64, 32, 4, 2), (64, 32, 4, 2)],
    (4, 256): [(32, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)],
}

# (bytes an element, largest chunk size) -> the solve's warps and the scan's tiles, for the same three.
_DELTA = {
    (2, 16): [(1, 32, 4, 2), (1, 32, 4, 2), (1, 32, 4, 2)],
    (2, 32): [(2, 32, 4, 2), (2, 32, 4, 2), (2, 32, 4, 2)],
    (2, 64): [(8, 64, 4, 1), (8, 64, 4, 2), (4, 64, 4, 2)],
    (4, 32): [(4, 16, 4, 1), (4, 16, 4, 1), (4, 16, 4, 1)],
    (4, 64): [(8, 16, 8, 1), (8, 16, 8, 1), (4, 16, 4, 1)],
}

_GENERATIONS: tuple[Generation, ...] = ("ada", "ampere", "hopper")


def attention_tiles(generation: Generation, element_bytes: int, head_size: int, tokens: int = 0) -> AttentionTiles:
    """Without `tokens`, the tiles suit a pack of any length, as exact mode needs."""
    if generation == "hopper" and element_bytes == 2 and head_size > 128 and tokens >= LONG_PACK:
        return AttentionTiles(128, 64, 8, 2)
    return AttentionTiles(*_look_up(_ATTENTION, generation, element_bytes, head_size))


def delta_tiles(generation: Generation, element_bytes: int, chunk_size: int) -> DeltaTiles:
    warps, *scan = _look_up(_DELTA, generation, element_bytes, chunk_size)
    return DeltaTiles(SolveTiles(warps), ScanTiles(*scan))


def has_mosaic(generation: Generation) -> bool:
    """Mosaic's kernels have not been run over several devices, so a mesh keeps to Triton's."""
    return generation == "hopper" and jax.__version_info__ >= MOSAIC_JAX and jax.sharding.get_abstract_mesh().size <= 1


def mosaic_takes(operation: str, sizes: tuple[int, ...], dtype: str) -> bool:
    """Mosaic's kernels work on squares of 64. Its delta rule has no spare terms, so it needs float16's 11 bits."""
    dtypes = ("float16", "bfloat16") if operation == "attention" else ("float16",)
    return dtype in dtypes and all(size % 64 == 0 for size in sizes)


def mosaic_attention_tiles(head_size: int, tokens: int) -> MosaicAttentionTiles:
    """In a short pack, two heads that share a program would leave cores idle."""
    if head_size <= 64:
        return MosaicAttentionTiles(2, 128, 2, take_turns=True)
    return MosaicAttentionTiles(1 if tokens <= SHORT_PACK else 2, 64, 2, take_turns=False)


def on_mosaic(tiles: TunableTiles) -> bool:
    if isinstance(tiles, DeltaTiles):
        return isinstance(tiles.solve, MosaicSolveTiles) or isinstance(tiles.scan, MosaicScanTiles)
    return isinstance(tiles, MosaicAttentionTiles)


def expert_tiles(element_bytes: int) -> ExpertTiles:
    """These were not timed on any GPU. They fit every generation, and leave room for several programs on a core."""
    return ExpertTiles(128, 64, 4, 3) if element_bytes == 2 else ExpertTiles(64, 32, 4, 2)


def _look_up(table: dict, generation: Generation, element_bytes: int, size: int) -> tuple[int, int, int, int]:
    row = next(row for (width, largest), row in table.items() if width >= element_bytes and largest >= size)
    return row[_GENERATIONS.index(generation)]


def target_device() -> str:
    """Name the kind of device that the mesh in use names, as when cross-compiling, or else that of the default one."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]).device_kind


def target_generation() -> Generation:
    return generation_of(target_device())


def generation_of(device_kind: str) -> Generation:
    if re.search(r"\b(G?H[1-8]00|H20)\b", device_kind):
        return "hopper"
    return "ampere" if re.search(r"\b(A100|A800|A30)\b", device_kind) else "ada"


def built_in_tiles(
    generation: Generation, operation: str, sizes: tuple[int, ...], dtype: str, tokens: int, *, mosaic: bool = True
) -> TunableTiles:
    """The delta rule's are for chunks of `LARGEST_CHUNK`. Without `mosaic`, the tiles are Triton's on any GPU."""
    attends, element_bytes = operation == "attention", 4 if dtype == "float32" else 2
    if mosaic and has_mosaic(generation) and mosaic_takes(operation, sizes, dtype):
        return mosaic_attention_tiles(sizes[0], tokens) if attends else MOSAIC_DELTA_TILES
    if attends:
        return attention_tiles(generation, element_bytes, sizes[0], tokens)
    return delta_tiles(generation, element_bytes, LARGEST_CHUNK)
