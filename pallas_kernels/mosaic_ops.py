"""The Mosaic GPU kernels are built from these: a launch, tiles in shared memory, a queue of them, and products.

A thread is a warpgroup of 128 here, which shares each array among its registers.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from pallas_kernels.tiles import SIDE

plgpu: Any = mosaic_gpu
"""These kernels need jax 0.11.2, whose signatures differ from those of the jax that types are checked with."""
Ref = Any
"""A kernel sees an array in device memory or in shared memory as this."""

PATTERN = 8
"""The order of the banks repeats after this many lines."""
_BANKS = plgpu.SwizzleTransform(2 * SIDE)


def launch(
    body: Callable[..., None],
    outputs: Any,
    shared: Sequence[Any],
    *,
    name: str,
    grid: dict[str, int],
    threads: int,
    interpret: bool,
) -> Callable[..., Any]:
    """`body` gets the operands, the outputs and then `shared`. The last axis of `grid` varies fastest."""
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=shared,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=threads,
        thread_name="thread",
        interpret=plgpu.InterpretGPUParams(detect_races=True, on_race="raise") if interpret else None,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def tiles_of(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Ask for shared memory that the tensor cores can read. It is copied from and to multiples of `PATTERN` lines."""
    size = jnp.dtype(dtype).itemsize
    line_bytes = min(shape[-1] * size, 2 * SIDE)
    blocks = plgpu.TilingTransform((PATTERN, line_bytes // size))
    return plgpu.SMEM(shape, dtype, transforms=(blocks, plgpu.SwizzleTransform(line_bytes)))


def touch(*tables: Ref) -> Array:
    """Load the start of each table at once, and give a zero that waits for them all. No entry may be negative.

    Each load that depends on the one before would otherwise wait for memory in its turn.
    """
    return jnp.right_shift(reduce(jnp.bitwise_or, (table[0] for table in tables)), 31)


def divide_registers(*, fetching: bool, multiplying: int = 2) -> None:
    """Threads that multiply need more than an even share of a core's registers, and the one that fetches less."""
    if multiplying > 1:
        least, most = (40, 232) if multiplying == 2 else (32, 160)
        plgpu.set_max_registers(least if fetching else most, action="decrease" if fetching else "increase")


class Square(NamedTuple):
    """These are two views of one square of `SIDE` by `SIDE` in shared memory, or of one for each stage of a queue.

    The tensor cores want blocks of `PATTERN` lines, while a copy that starts at any token wants single lines. At this
    width both put each number at the same address. jax does not promise that, so the start-up check tries it.
    """

    lines: Ref
    blocks: Ref

    @staticmethod
    def request(*stages: int, dtype: DTypeLike, interpret: bool) -> Any:
        shape = (*stages, SIDE, SIDE)
        if interpret:  # The interpreter would give each view memory of its own.
            return [tiles_of(shape, dtype)]
        return plgpu.RefUnion(plgpu.SMEM(shape, dtype, transforms=(_BANKS,)), tiles_of(shape, dtype))

    @classmethod
    def of(cls, granted: Any) -> "Square":
        views = list(granted)
        return cls(views[0], views[-1])

    def at(self, stage: Array) -> "Square":
        return Square(self.lines.at[stage], self.blocks.at[stage])

    def fetch(self, source: Ref, start: Array, square: Array, barrier: Ref) -> None:
        """Start to copy `SIDE` lines of the `square`-th group of columns. Lines past the end arrive as zeros."""
        plgpu.copy_gmem_to_smem(source.at[pl.ds(start, SIDE), pl.ds(square * SIDE, SIDE)], self.lines, barrier)

    def send(self, target: Ref, start: Array, length: Array, square: Array) -> None:
        """Start to copy the first `length` lines. A copy has no mask, so it is made of pieces of fixed sizes."""

        def piece(offset: Array | int, size: int) -> None:
            offset = offset if isinstance(offset, int) else pl.multiple_of(offset, PATTERN)
            lines = target.at[pl.ds(start + offset, size), pl.ds(square * SIDE, SIDE)]
            plgpu.copy_smem_to_gmem(self.lines.at[pl.ds(offset, size)], lines)

        pl.when(length == SIDE)(partial(piece, 0, SIDE))

        @pl.when(length < SIDE)
        def _() -> None:
            for size in (SIDE // 2, SIDE // 4, PATTERN):
                pl.when(length & size != 0)(partial(piece, length & -2 * size, size))
            for size in range(1, PATTERN):
                pl.when(length & PATTERN - 1 == size)(partial(piece, length & -PATTERN, size))


class Queue(NamedTuple):
    """One thread fills a ring of stages in shared memory, and others use them, in the same order of steps."""

    filled: Ref
    used: Ref
    stages: int

    @staticmethod
    def request(stages: int, *, copies: int, users: int) -> tuple[Any, ...]:
        return tuple(plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (copies, users))

    def stage(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.stages))

    def claim(self, step: Array) -> tuple[Array, Ref]:
        """Wait until this step's stage is free. Give it, and the barrier that its copies must signal."""
        stage = self.stage(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.used.at[stage]))
        return stage, self.filled.at[stage]

    def take(self, step: Array) -> Array:
        stage = self.stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        return stage

    def release(self, stage: Array) -> None:
        plgpu.barrier_arrive(self.used.at[stage])

    def close(self, steps: Array) -> None:
        """The filling thread waits for the last stages too, since every signal must be seen."""
        last = pl.loop(jnp.maximum(steps - self.stages, 0), steps)
        last(lambda step: plgpu.barrier_wait(self.used.at[self.stage(step)]))


class Sum(NamedTuple):
    """This is a sum of products. A left operand is in registers or in shared memory, and a right one in the latter."""

    pairs: Sequence[tuple[Any, Ref]]
    onto: Float32[Array, "rows columns"] | None = None


def multiply(*sums: Sum, meanwhile: Callable[[], None] = lambda: None) -> list[Float32[Array, "rows columns"]]:
    """Start all the products, call `meanwhile`, and wait for them."""

    def start(totals: Sequence[Ref]) -> None:
        for total, (pairs, _) in zip(totals, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(total, left, right)
        meanwhile()

    firsts = (full((SIDE, pairs[0][1].shape[1]), 0) if onto is None else onto for pairs, onto in sums)
    return pl.run_state(start)([plgpu.ACC.init(first) for first in firsts])


def full(shape: tuple[int, ...], value: float) -> Float32[Array, "..."]:
    """Give a matrix in the registers of a product's result, or a number for each of its rows."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def places(shape: tuple[int, int], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def load_along(vector: Ref, axis: int) -> Array:
    """Load a number for each row (axis 0) or for each column (axis 1) of a product's result."""
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: Array, axis: int, shape: tuple[int, ...] = (SIDE, SIDE)) -> Array:
    """Repeat a vector that lies along `axis` until it fills a matrix."""
    return lax.broadcast_in_dim(vector, shape, [axis])


def clear_from(length: Array, squares: Sequence[Ref]) -> None:
    """Put zeros in the lines from `length` on, since a weight of zero would not hide a NaN there."""

    @pl.when(length < SIDE)
    def _() -> None:
        for square in squares:
            lines = plgpu.load(square, layout=plgpu.Layout.WGMMA)
            square[...] = jnp.where(places((SIDE, SIDE), 0) < length, lines, jnp.zeros_like(lines))
        plgpu.commit_smem()


def load_transposed(square: Ref) -> Array:
    loaded = plgpu.load(square.T, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=square.dtype.itemsize == 2)
    return plgpu.layout_cast(loaded, plgpu.Layout.WGMMA)


def store_transposed(square: Ref, matrix: Array) -> None:
    square.T[...] = plgpu.layout_cast(matrix.astype(square.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
