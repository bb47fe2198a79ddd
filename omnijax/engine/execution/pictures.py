"""Run the vision tower on a picture, or on several small ones, padded to a bucket of patches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from omnijax.engine.cache.results import Features
from omnijax.engine.execution.compiling import COMPILER_OPTIONS, Steps, awaited, compile_ahead, in_background
from omnijax.engine.execution.exporting import call_traced_once
from omnijax.engine.execution.flat import Flat
from omnijax.engine.execution.half_copies import HalfCopies, has_room_for_copies
from omnijax.engine.execution.mailbox import Mailbox
from omnijax.engine.execution.memory import pinned_sharding
from omnijax.engine.planning.buckets import ladder
from omnijax.engine.planning.layout import PictureCells
from omnijax.engine.rows import Picture
from omnijax.model.numerics import Numerics
from omnijax.model.sharding import kept_whole
from omnijax.model.vision import Patches, VisionTower, embed_pictures
from pallas_kernels.tables import Table

SMALLEST_BUCKET = 256
MOST_PICTURES = 16
Pixels = UInt8[np.ndarray, "_ _ 3"]

_program = partial(jax.jit, static_argnames="numerics")


class PictureEncoder:
    def __init__(self, tower: VisionTower, numerics: Numerics, *, one_program: bool, budget: int) -> None:
        """A picture of more than `budget` tokens runs block by block, so that it can give way."""
        self.config, self._one_program, self._budget = tower.config, one_program, budget
        self.quick_tokens = budget
        """A picture of more tokens takes long, or has yet to be compiled."""
        self.compiling: set[int] = set()
        """Pictures pass over these buckets for larger ones, until they are compiled."""
        on_one_gpu = one_program and not numerics.mesh
        # In exact mode a picture always runs alone and in its own bucket, so it is repeatable without tiles.
        self._most_pictures = MOST_PICTURES if on_one_gpu and not numerics.exact else 1
        self._numerics = replace(numerics, exact=False)
        self._embeddings = Flat.of((tower.patch_embed, tower.pos_embed))
        self._parts = [*Flat.each(tower.blocks), Flat.of(tower.merger)]
        """These are the blocks, and then the merger. Joined vectors would cost a launch for each bias."""
        if on_one_gpu and numerics.fine_dtype == "float16" and has_room_for_copies():
            self._copies = HalfCopies(bias for block in tower.blocks for bias in block.narrow_biases())
            self._parts = jax.tree.map(self._copies.of, self._parts)
        self._mailbox = Mailbox() if on_one_gpu else None

    def bucket(self, tokens: int) -> int:
        bucket = ladder(tokens * self.config.merge_size**2, SMALLEST_BUCKET)
        while bucket in self.compiling:
            bucket = ladder(bucket + 1, SMALLEST_BUCKET)
        return bucket

    def is_slow(self, picture: Picture) -> bool:
        return picture.token_count > self.quick_tokens

    def __call__(self, picture: Picture) -> Features:
        """Start the tower, and do not wait for it. The lines after the picture's tokens are padding."""
        return self._launch([picture])

    def each(self, pictures: Sequence[Picture]) -> Iterator[Features]:
        """Give the same as a call for each, up to rounding, with several small pictures in one launch."""
        groups: list[list[Picture]] = []
        for picture in pictures:
            if (
                not groups
                or len(groups[-1]) == self._most_pictures
                or _tokens([*groups[-1], picture]) > self.quick_tokens
            ):
                groups.append([])
            groups[-1].append(picture)
        for group in groups:
            if len(group) == 1:
                yield self._launch(group)
                continue
            joint = _widened(self._launch(group), self._lines(self._budget))
            for index, picture in enumerate(group):
                yield _cut(joint, np.int32(_tokens(group[:index])), self._lines(picture.token_count))

    def in_steps(self, picture: Picture) -> Steps[Features]:
        """Give the same bits as a call does, but compile on another thread, and give way after each program."""
        bucket = self.bucket(picture.token_count)
        if self._runs_whole(bucket):
            yield from awaited(in_background(self._compile_whole, bucket))
            return self._run([picture.pixels], bucket, self._parts).block_until_ready()
        inputs, parts, numerics = map(_flat, self._inputs([picture.pixels], bucket)), self._parts, self._numerics
        x, patches = yield from _step(_embed, self._embeddings, *inputs, numerics)
        for block in parts[:-1]:
            x = yield from _step(_run_block, block, x, patches, numerics)
        return (yield from _step(_merge, parts[-1], x, patches, numerics))

    def compile(self, bucket: int) -> Features:
        cell, whole = self.config.patch_size * self.config.merge_size, self._runs_whole(bucket)
        parts = self._parts if whole else [*{part.structure: part for part in self._parts}.values()]
        if whole:
            self._compile_whole(bucket)
        features = self._run([np.zeros((cell, cell, 3), np.uint8)], bucket, parts)
        if whole and self._most_pictures > 1:
            _cut(_widened(features, self._lines(self._budget)), np.int32(0), len(features))
        return features.block_until_ready()

    def _compile_whole(self, bucket: int) -> None:
        inputs = [*map(_flat, self._inputs([], bucket))]
        given = jax.device_put(inputs, pinned_sharding()) if self._mailbox else inputs
        compile_ahead(_whole_tower, self._embeddings, self._parts, *given, self._numerics)

    def _lines(self, tokens: int) -> int:
        return self.bucket(tokens) // self.config.merge_size**2

    def _launch(self, pictures: Sequence[Picture]) -> Features:
        return self._run([one.pixels for one in pictures], self.bucket(_tokens(pictures)), self._parts)

    def _runs_whole(self, bucket: int) -> bool:
        return self._one_program and bucket <= self.bucket(self._budget)

    def _run(self, pictures: list[Pixels], bucket: int, parts: list[Flat]) -> Features:
        def whole(pixels: Table, grids: Table) -> tuple[Array, Features]:
            return _whole_tower(self._embeddings, parts, pixels, grids, self._numerics)

        pixels, grids = self._inputs(pictures, bucket)
        if not self._runs_whole(bucket):
            return _tower(self._embeddings, parts, _flat(pixels), _flat(grids), self._numerics)
        return (self._mailbox.send(whole, pixels, grids) if self._mailbox else whole(_flat(pixels), _flat(grids)))[1]

    def _inputs(self, pictures: list[Pixels], bucket: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Give the parts of the pixels, and those of the grids."""
        size = self.config.patch_size
        grids = np.array([(len(pixels) // size, pixels.shape[1] // size) for pixels in pictures], np.int32)
        padding = np.zeros(bucket * size * size * 3 - sum(pixels.size for pixels in pictures), np.uint8)
        return [*pictures, padding], [grids, np.zeros(2 * self._most_pictures - grids.size, np.int32)]


def _flat(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=None)


def _tokens(pictures: Sequence[Picture]) -> int:
    return sum(picture.token_count for picture in pictures)


@partial(jax.jit, static_argnames="lines")
def _widened(features: Features, lines: int) -> Features:
    """Pictures are cut from an array of one size, or every pair of buckets would be a program."""
    return jnp.pad(features, [(0, lines - len(features)), (0, 0)])


@partial(jax.jit, static_argnames="lines")
def _cut(features: Features, start: Int[Array, ""], lines: int) -> Features:
    return jnp.take(features, start + jnp.arange(lines), axis=0, mode="clip")


def place_pictures(
    lines: Float[Array, "lines width"], parts: Sequence[PictureCells], features: Sequence[Features]
) -> Float[Array, "lines width"]:
    """Copy each part's cells from its features to its place. `lines` is donated."""
    for part, cells in zip(parts, features, strict=True):
        lines = place_cells(lines, cells, _on_device(part.place, part.cells.start, part.cells.stop))
    return lines


@lru_cache(maxsize=256)
def _on_device(*bounds: int) -> Int[Array, " bounds"]:
    """Screenshots of one size lie at the same place in each prompt, and a launch would wait for the copy."""
    return jax.device_put(np.array(bounds, np.int32))


@partial(jax.jit, donate_argnames="lines")
def place_cells(lines: Float[Array, "lines width"], features: Features, bounds: Int[Table, " 3"]) -> Array:
    """Copy a picture's cells from `start` to `stop` to the lines from `place` on."""
    place, start, stop = bounds
    cell = jnp.arange(len(lines)) - place + start
    return jnp.where(((start <= cell) & (cell < stop))[:, None], jnp.take(features, cell, axis=0, mode="clip"), lines)


def _step(program: Any, *arguments: Any) -> Steps[Any]:
    yield from awaited(in_background(compile_ahead, program, *arguments))
    return jax.block_until_ready(program(*arguments))


def _tower(embeddings: Flat, parts: list[Flat], pixels: Table, grids: Table, numerics: Numerics) -> Features:
    x, patches = _embed(embeddings, pixels, grids, numerics)
    for block in parts[:-1]:
        x = _run_block(block, x, patches, numerics)
    return _merge(parts[-1], x, patches, numerics)


# A CUDA graph of the tower takes the host about as long as its launches do, and the GPU would wait for all of that.
@partial(jax.jit, static_argnames="numerics", compiler_options=COMPILER_OPTIONS | {"xla_gpu_enable_command_buffer": ""})
def _whole_tower(
    embeddings: Flat, parts: list[Flat], pixels: Table, grids: Table, numerics: Numerics
) -> tuple[Array, Features]:
    """The grids come back as a receipt, which is small enough to keep."""
    if numerics.mesh:
        return jnp.asarray(grids), _tower(embeddings, parts, pixels, grids, numerics)
    inputs = jax.device_put((pixels, grids), jax.memory.Space.Device)
    return inputs[1], call_traced_once(_tower, embeddings, parts, *inputs, numerics=numerics)


@_program
def _embed(
    embeddings: Flat, pixels: UInt8[Table, " bytes"], grids: Int[Table, " sides"], numerics: Numerics
) -> tuple[Float[Array, "patches width"], Patches]:
    patch_embed, pos_embed = embeddings.modules()
    embedded = embed_pictures(patch_embed, pos_embed, pixels, grids.reshape(-1, 2), numerics)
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
