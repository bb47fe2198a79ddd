"""Make random operands for a state and its branches, for the start-up check and the benchmark."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pallas_kernels.rotary_heads import operands as rotary
from pallas_kernels.short_conv.operands import NO_LINE, Heads, Past, Tails
from pallas_kernels.tables import PAGE_SIZE, ChunkTable, KeyRanges, Pages, PageTable, Segment, chunk_table


class Tree(NamedTuple):
    """A tree gives the lengths of a stored prefix, a state that continues it, its branches, and padding."""

    state: int
    branches: tuple[int, ...] = ()
    stored: int = 0
    padding: int = 0
    bidirectional: bool = False

    @property
    def real(self) -> int:
        return self.state + sum(self.branches)


def key_ranges(tree: Tree) -> KeyRanges:
    first = np.arange(tree.real + tree.padding, dtype=np.int32)
    first[: tree.state * tree.bidirectional] = 0
    ends = [tree.real, *(tree.state + np.cumsum(tree.branches, dtype=int)), 0]
    return KeyRanges(first, np.repeat(ends, [tree.state, *tree.branches, tree.padding]).astype(np.int32))


def attention_operands(
    tree: Tree, heads: tuple[int, int], size: int, dtype: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, KeyRanges, Pages | None]:
    rng = np.random.default_rng(0)
    query, key, value = (_tokens(rng.standard_normal((tree.real, n, size)), tree, dtype) for n in (*heads, heads[1]))
    ranges = key_ranges(tree)
    if not tree.stored:
        return query, key, value, ranges, None
    lengths = np.minimum(range(tree.stored, 0, -PAGE_SIZE), PAGE_SIZE)
    pools = rng.standard_normal((2, len(lengths), PAGE_SIZE, heads[1], size), np.float32)
    pages = np.arange(len(lengths))[::-1]
    pools[:, pages[-1], lengths[-1] :] = np.nan
    table = np.zeros((4, 2 * len(pages)), np.int32)
    table[:, : len(pages)] = np.broadcast_arrays(pages, lengths, 0, tree.real)
    return (
        query,
        key,
        value,
        ranges,
        Pages(jnp.asarray(pools[0], dtype), jnp.asarray(pools[1], dtype), PageTable(*table)),
    )


def delta_operands(
    tree: Tree, heads: tuple[int, int], size: int, dtype: str, chunk_size: int, *, value_size: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, ChunkTable, np.ndarray]:
    """The state starts from slot 0 and is saved in slot 1."""
    rng = np.random.default_rng(0)
    value_size = value_size or size
    vectors = rng.standard_normal((2, tree.real, heads[0], size))
    query, key = (_tokens(x / np.linalg.norm(x, axis=-1, keepdims=True), tree, dtype) for x in vectors)
    value = _tokens(rng.standard_normal((tree.real, heads[1], value_size)), tree, dtype)
    log_decay = _tokens(-np.exp(rng.uniform(-7, 0, (tree.real, heads[1]))), tree, "float32")
    beta = _tokens(rng.uniform(0, 1, (tree.real, heads[1])), tree, "float32")
    segments = [Segment(0, tree.state, source=0, saves=((tree.state, 1),))]
    for length in tree.branches:
        segments.append(Segment(segments[-1].start + segments[-1].length, length, source=1))
    table = chunk_table(segments, chunk_size=chunk_size, capacity=len(query) // 8 + len(segments) + 16)
    return query, key, value, log_decay, beta, table, rng.standard_normal((2, heads[1], size, value_size), np.float32)


def conv_operands(tree: Tree, heads: Heads, dtype: str, width: int = 4) -> tuple[np.ndarray, Past, np.ndarray, Tails]:
    """The state continues stored lines. There is no padding, because the convolution gives no zeros for it."""
    rng, reach = np.random.default_rng(0), width - 1
    rows = [np.r_[NO_LINE - 1 - np.arange(reach), : tree.state]]
    for end, length in zip(tree.state + np.cumsum(tree.branches, dtype=int), tree.branches, strict=True):
        rows.append(np.r_[rows[0][-reach:], end - length : end])
    history = np.concatenate([sliding_window_view(row[:-1], reach) for row in rows]).astype(np.int32)
    stored, taps = (rng.standard_normal((lines, heads.channels), np.float32) / 2 for lines in (2 * reach, width))
    tails = Tails(history[1], np.arange(reach, 2 * reach, dtype=np.int32))
    x = rng.standard_normal((tree.real, heads.channels), np.float32).astype(jnp.dtype(dtype))
    return x, Past(history, stored, np.zeros(1, np.int32)), taps, tails


def rotary_operands(
    tokens: int, heads: rotary.Heads, rotated: int, dtype: str
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray, rotary.Pools]:
    """Every other token is kept, in no order."""
    rng, pages = np.random.default_rng(0), -(-tokens // PAGE_SIZE)
    projected = (rng.standard_normal((tokens, sum(heads.widths)), np.float32) / 2).astype(jnp.dtype(dtype))
    angles = rng.uniform(0, 7, (tokens, rotated // 2)).astype(np.float32)
    places = np.where(np.arange(tokens) % 2, -1, rng.permutation(tokens)).astype(np.int32)
    keys, values = (jnp.full((pages, PAGE_SIZE, heads.kv_heads, heads.size), fill, dtype) for fill in (1, 2))
    gains = rng.uniform(0.2, 0.6, (2, heads.size)).astype(np.float32)
    return [projected], np.stack([np.cos(angles), np.sin(angles)], axis=1), gains, rotary.Pools(keys, values, places)


def product_operands(lines: int, inputs: int, outputs: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((lines, inputs), (inputs, outputs)))
    return x.astype(jnp.dtype(dtype)), (weight * inputs**-0.5 / 2).astype(jnp.dtype(dtype))


def expert_operands(
    tokens: int, width: int, inner: int, dtype: str, *, experts: int = 5, chosen: int = 2
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The experts are chosen unevenly, so that some have several tiles and others less than one."""
    rng = np.random.default_rng(0)
    choices = np.argsort(rng.gumbel(size=(tokens, experts)) + np.arange(experts))[:, -chosen:].astype(np.int32)
    shares = rng.dirichlet(np.ones(chosen), tokens).astype(np.float32)
    gate_up, down = (
        (rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5).astype(jnp.dtype(dtype))
        for shape in ((experts, 2 * inner, width), (experts, width, inner))
    )
    return rng.standard_normal((tokens, width), np.float32).astype(jnp.dtype(dtype)), choices, shares, gate_up, down


def _tokens(real: np.ndarray, tree: Tree, dtype: str) -> np.ndarray:
    padding = np.full((tree.padding, *real.shape[1:]), np.nan)
    return np.concatenate([real, padding]).astype(jnp.dtype(dtype))
