"""Run the vision tower on one picture at a time, padded to a bucket of patches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from omnijax.engine.cache.results import Features
from omnijax.engine.execution.compiling import COMPILER_OPTIONS, Steps, awaited, compile_ahead, in_background
from omnijax.engine.execution.exporting import call_traced_once
from omnijax.engine.execution.flat import Flat
from omnijax.engine.planning.buckets import ladder
from omnijax.engine.planning.layout import PictureCells
from omnijax.engine.rows import Picture
from omnijax.model.numerics import Numerics
from omnijax.model.sharding import kept_whole
from omnijax.model.vision import Patches, VisionTower, embed_picture
from pallas_kernels.tables import Table

SMALLEST_BUCKET = 256

_program = partial(jax.jit, static_argnames="numerics")


class PictureEncoder:
    def __init__(self, tower: VisionTower, numerics: Numerics, *, one_program: bool, budget: int) -> None:
        """A picture of more than `budget` tokens runs block by block, so that it can give way."""
        self.config, self._one_program, self._budget = tower.config, one_program, budget
        self.quick_tokens = budget
        """A picture of more tokens takes long, or has yet to be compiled."""
        self.compiling: set[int] = set()
        """Pictures pass over these buckets for larger ones, until they are compiled."""
        # A picture always runs alone and in its own bucket, so it is repeatable without exact mode's tiles.
        self._numerics = replace(numerics, exact=False)
        self._embeddings = Flat.of((tower.patch_embed, tower.pos_embed))
        self._blocks = Flat.each(tower.blocks)
        if one_program and not numerics.mesh:
            self._blocks = [block.with_vectors_joined() for block in self._blocks]
        self._merger = Flat.of(tower.merger)

    def bucket(self, tokens: int) -> int:
        bucket = ladder(tokens * self.config.merge_size**2, SMALLEST_BUCKET)
        while bucket in self.compiling:
            bucket = ladder(bucket + 1, SMALLEST_BUCKET)
        return bucket

    def is_slow(self, picture: Picture) -> bool:
        return picture.token_count > self.quick_tokens

    def __call__(self, picture: Picture) -> Features:
        """Start the tower, and do not wait for it. The lines after the picture's tokens are padding."""
        bucket = self.bucket(picture.token_count)
        return self._program(bucket)(*self._operands(picture.pixels, bucket, self._blocks))

    def in_steps(self, picture: Picture) -> Steps[Features]:
        """Give the same bits as a call does, but compile on another thread, and give way after each program."""
        bucket = self.bucket(picture.token_count)
        embeddings, blocks, merger, pixels, grid, numerics = self._operands(picture.pixels, bucket, self._blocks)
        if self._program(bucket) is _whole_tower:
            return (yield from _step(_whole_tower, embeddings, blocks, merger, pixels, grid, numerics))
        x, patches = yield from _step(_embed, embeddings, pixels, grid, numerics)
        for block in blocks:
            x = yield from _step(_run_block, block, x, patches, numerics)
        return (yield from _step(_merge, merger, x, patches, numerics))

    def compile(self, bucket: int) -> Features:
        cell, program = self.config.patch_size * self.config.merge_size, self._program(bucket)
        kinds = {block.structure: block for block in self._blocks}
        blocks = self._blocks if program is _whole_tower else [*kinds.values()]
        operands = self._operands(np.zeros((cell, cell, 3), np.uint8), bucket, blocks)
        if program is _whole_tower:
            compile_ahead(program, *operands)
            # A GPU records a program's command buffer in its second run.
            program(*operands)
        return program(*operands).block_until_ready()

    def _program(self, bucket: int) -> Any:
        return _whole_tower if self._one_program and bucket <= self.bucket(self._budget) else _tower

    def _operands(self, pixels: UInt8[np.ndarray, "height width 3"], bucket: int, blocks: list[Flat]) -> tuple:
        size = self.config.patch_size
        padded = np.zeros(bucket * size * size * 3, np.uint8)
        padded[: pixels.size] = pixels.ravel()
        grid = np.array(pixels.shape[:2], np.int32) // size
        return self._embeddings, blocks, self._merger, padded, grid, self._numerics


def place_pictures(
    lines: Float[Array, "lines width"], parts: Sequence[PictureCells], features: Sequence[Features]
) -> Float[Array, "lines width"]:
    """Copy each part's cells from its features to its place. `lines` is donated."""
    for part, cells in zip(parts, features, strict=True):
        lines = place_cells(lines, cells, np.array([part.place, part.cells.start, part.cells.stop], np.int32))
    return lines


@partial(jax.jit, donate_argnames="lines")
def place_cells(lines: Float[Array, "lines width"], features: Features, bounds: Int[Table, " 3"]) -> Array:
    """Copy a picture's cells from `start` to `stop` to the lines from `place` on."""
    place, start, stop = bounds
    cell = jnp.arange(len(lines)) - place + start
    return jnp.where(((start <= cell) & (cell < stop))[:, None], jnp.take(features, cell, axis=0, mode="clip"), lines)


def _step(program: Any, *arguments: Any) -> Steps[Any]:
    yield from awaited(in_background(compile_ahead, program, *arguments))
    return jax.block_until_ready(program(*arguments))


def _tower(
    embeddings: Flat, blocks: list[Flat], merger: Flat, pixels: Table, grid: Table, numerics: Numerics
) -> Features:
    x, patches = _embed(embeddings, pixels, grid, numerics)
    for block in blocks:
        x = _run_block(block, x, patches, numerics)
    return _merge(merger, x, patches, numerics)


@partial(jax.jit, static_argnames="numerics", compiler_options=COMPILER_OPTIONS)
def _whole_tower(
    embeddings: Flat, blocks: list[Flat], merger: Flat, pixels: Table, grid: Table, numerics: Numerics
) -> Features:
    run = _tower if numerics.mesh else partial(call_traced_once, _tower)
    return run(embeddings, blocks, merger, pixels, grid, numerics=numerics)


@_program
def _embed(
    embeddings: Flat, pixels: UInt8[Table, " bytes"], grid: Int[Table, " 2"], numerics: Numerics
) -> tuple[Float[Array, "patches width"], Patches]:
    patch_embed, pos_embed = embeddings.modules()
    embedded = embed_picture(patch_embed, pos_embed, pixels, grid, numerics)
    return jax.tree.map(partial(kept_whole, mesh=numerics.mesh), embedded)


@_program
def _run_block(block: Flat, x: Array, patches: Patches, numerics: Numerics) -> Float[Array, "patches width"]:
    return kept_whole(block.modules()(x, patches, numerics), numerics.mesh)


@_program
def _merge(merger: Flat, x: Array, patches: Patches, numerics: Numerics) -> Features:
    """If any token is not finite, none is. A finite pack that held a part then vouches for the whole."""
    features = merger.modules()(x, numerics)
    padding = patches.ranges.last[:: len(x) // len(features), None] == 0
    return kept_whole(jnp.where(jnp.all(jnp.isfinite(features) | padding), features, jnp.nan), numerics.mesh)
