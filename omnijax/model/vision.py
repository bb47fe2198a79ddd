"""This is the Qwen3.5 vision tower. Its residual stream is float32, since bfloat16 here is what moves answers most."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from omnijax.model.attention import attend
from omnijax.model.config import VisionConfig
from omnijax.model.layers import Embedding, Linear, cos_sin_of
from omnijax.model.norms import LayerNorm
from omnijax.model.numerics import FLOAT32, Numerics
from omnijax.model.sharding import HeadSplit
from pallas_kernels import KeyRanges, tables
from pallas_kernels.rotary_heads.api import rotary_heads
from pallas_kernels.rotary_heads.operands import Heads

ROPE_THETA = 10_000.0


class Patches(NamedTuple):
    """This says where the pictures' patches lie. They are listed cell by cell, and padded to a bucket."""

    cos_sin: Float[Array, "patches 2 pairs"]
    ranges: KeyRanges


def embed_pictures(
    patch_embed: "PatchEmbed",
    pos_embed: Embedding,
    pixels: UInt8[tables.Table, " bytes"],
    grids: Int[tables.Table, "pictures 2"],
    numerics: Numerics,
) -> tuple[Float[Array, "patches width"], Patches]:
    """Cut pictures into patches, and embed them with their positions.

    `pixels` holds one picture after another, line by line, padded to a bucket of patches. `grids` counts the rows and
    columns of patches in each, or has zeros. The sizes are data, so that one program serves all pictures of a bucket.
    """
    config, grids = patch_embed.config, jnp.asarray(grids)
    size, merge, side = config.patch_size, config.merge_size, config.position_side
    strips, ends = jnp.reshape(pixels, (-1, size, 3)), grids.prod(1).cumsum()
    real = jnp.arange(len(strips) // size) < ends[-1]
    patch = jnp.where(real, jnp.arange(len(real)), 0)
    picture = (patch[:, None] >= ends).sum(1)
    (rows, columns), end = grids[picture].T, ends[picture]
    first = end - rows * columns
    cell, within = jnp.divmod(patch - first, merge**2)
    row, column = (
        cell // (columns // merge) * merge + within // merge,
        cell % (columns // merge) * merge + within % merge,
    )
    cut = strips[(row[:, None] * size + jnp.arange(size)) * columns[:, None] + (first * size + column)[:, None]]

    def neighbours(index: Array, count: Array) -> tuple[Array, Array]:
        """The table of learnt positions is stretched over the picture, so a patch lies between two of its lines."""
        low, rest = jnp.divmod(index * (side - 1), jnp.maximum(count - 1, 1))
        beyond = (rest / jnp.maximum(count - 1, 1)).astype(jnp.float32)
        return jnp.stack([low, jnp.minimum(low + 1, side - 1)], 1), jnp.stack([1 - beyond, beyond], 1)

    (ys, y_shares), (xs, x_shares) = neighbours(row, rows), neighbours(column, columns)
    corners = pos_embed(ys[:, :, None] * side + xs[:, None])
    learnt = jnp.sum(corners * (y_shares[:, :, None] * x_shares[:, None])[..., None], axis=(1, 2))
    x = patch_embed(cut.reshape(len(real), -1, 3).swapaxes(1, 2), numerics) + learnt

    quarter = config.width // config.heads // 4
    frequencies = (ROPE_THETA ** (-np.arange(quarter) / quarter)).astype(np.float32)
    angles = jnp.concatenate([row[:, None] * frequencies, column[:, None] * frequencies], axis=1)
    return x, Patches(cos_sin_of(angles), KeyRanges(first, jnp.where(real, end, 0)))


class FineLinear(Linear):
    """This linear map has a bias, and its operands are never as coarse as bfloat16, whatever its weight's dtype."""

    def __init__(self, inputs: int, outputs: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, bias=True, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: Float[Array, "lines inputs"], numerics: Numerics = FLOAT32, result: DTypeLike = jnp.float32
    ) -> Float[Array, "lines outputs"]:
        operands = (operand.astype(numerics.fine_dtype) for operand in (x, self.matrix()))
        precision = numerics.precision if numerics.fine_dtype == "float32" else None
        return self.finish(jnp.dot(*operands, precision=precision, preferred_element_type=result), x, numerics)

    def lora_dtype(self, numerics: Numerics) -> DTypeLike:
        return jnp.float32


class PatchEmbed(nnx.Module):
    """`proj.weight` is `[channel * frame * y * x, width]`."""

    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        self.proj = FineLinear(3 * config.frames * config.patch_size**2, config.width, dtype=dtype, rngs=rngs)

    def __call__(
        self, pixels: UInt8[tables.Table, "patches 3 area"], numerics: Numerics
    ) -> Float[Array, "patches width"]:
        mean, std = (jnp.array(values, jnp.float32)[:, None] for values in (self.config.mean, self.config.std))
        values = (jnp.asarray(pixels, jnp.float32) / 255 - mean) / std
        return self.proj(jnp.repeat(values, self.config.frames, axis=1).reshape(len(pixels), -1), numerics)


class VisionAttention(nnx.Module):
    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.qkv = FineLinear(config.width, 3 * config.width, dtype=dtype, rngs=rngs)
        self.proj = FineLinear(config.width, config.width, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: Float[Array, "patches width"], patches: Patches, numerics: Numerics
    ) -> Float[Array, "patches width"]:
        size, split = x.shape[1] // self.heads, HeadSplit(self.heads, self.heads, numerics.devices)
        parts = rotary_heads(
            [self.qkv(x, numerics, numerics.fine_dtype)],
            patches.cos_sin,
            heads=Heads(self.heads, self.heads, size, size),
            dtype=numerics.fine_dtype,
            kernels=numerics.unsplit_kernels,
        )
        query, key, value = map(split.keys, parts[:3])
        mixed = attend(query, key, value, patches.ranges, None, numerics)[:, : self.heads]
        return self.proj(mixed.reshape(x.shape), numerics)


class VisionMLP(nnx.Module):
    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.linear_fc1 = FineLinear(config.width, config.mlp_width, dtype=dtype, rngs=rngs)
        self.linear_fc2 = FineLinear(config.mlp_width, config.width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Float[Array, "patches width"], numerics: Numerics) -> Float[Array, "patches width"]:
        inner = self.linear_fc1(x, numerics, numerics.fine_dtype)
        return self.linear_fc2(jax.nn.gelu(inner, approximate=True), numerics)


class VisionBlock(nnx.Module):
    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm1 = LayerNorm(config.width)
        self.attn = VisionAttention(config, dtype=dtype, rngs=rngs)
        self.norm2 = LayerNorm(config.width)
        self.mlp = VisionMLP(config, dtype=dtype, rngs=rngs)

    def narrow_biases(self) -> list[Float[Array, " _"]]:
        """These are rounded to `Numerics.fine_dtype` before they are added."""
        return [linear.bias.get_value() for linear in (self.attn.qkv, self.mlp.linear_fc1) if linear.bias is not None]

    def __call__(
        self, x: Float[Array, "patches width"], patches: Patches, numerics: Numerics
    ) -> Float[Array, "patches width"]:
        x += self.attn(self.norm1(x), patches, numerics)
        return x + self.mlp(self.norm2(x), numerics)


class Merger(nnx.Module):
    """The tower ends by joining the patches of each cell into one token."""

    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.joined = config.width * config.merge_size**2
        self.norm = LayerNorm(config.width)
        self.linear_fc1 = FineLinear(self.joined, self.joined, dtype=dtype, rngs=rngs)
        self.linear_fc2 = FineLinear(self.joined, config.out_width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Float[Array, "patches width"], numerics: Numerics) -> Float[Array, "cells out_width"]:
        inner = self.linear_fc1(self.norm(x).reshape(-1, self.joined), numerics)
        return self.linear_fc2(jax.nn.gelu(inner, approximate=False), numerics)


class VisionTower(nnx.Module):
    """The tower holds parameters only. `omnijax.engine.execution.pictures` runs them, block by block."""

    def __init__(self, config: VisionConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.patch_embed = PatchEmbed(config, dtype=dtype, rngs=rngs)
        self.pos_embed = Embedding(config.position_side**2, config.width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List([VisionBlock(config, dtype=dtype, rngs=rngs) for _ in range(config.depth)])
        self.merger = Merger(config, dtype=dtype, rngs=rngs)
