"""On Hopper, each core works through its share of a product's tiles, while one thread fetches their operands ahead.

It takes any product in 8 bits, and a gated one in 16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.eight_bits import Scaled, outputs_of
from pallas_kernels.matrix_product.tiles import CORES, LINE_BYTES, MOSAIC_LINES, MosaicProductTiles
from pallas_kernels.mosaic_ops import SIDE, Queue, Ref, divide_registers, launch, load_along, plgpu, spread, tiles_of

THREADS = MOSAIC_LINES // SIDE
LEAVING = 2
"""So many pieces of a thread's result can be on their way to memory at once."""


class _Shared(NamedTuple):
    lines: Ref
    weights: Ref
    queue: Ref
    results: Ref
    scales: Ref
    scales_arrived: Ref


class _Plan(NamedTuple):
    stages: int
    width: int
    """A tile has so many columns of the result."""
    halves: int
    """A gated tile has as many columns of the gate beside them."""
    adds: bool
    down: int
    across: int
    steps: int

    @property
    def programs(self) -> int:
        return min(self.down * self.across, CORES["hopper"])

    def each_tile(self, work: Callable[[Array, Array, Array], None]) -> Array:
        """Call `work` with each tile's first step, line and column. Give this core's count of steps."""
        program, down = lax.axis_index("program"), jnp.int32(self.down)
        turns = lax.div(self.down * self.across - program + (self.programs - 1), jnp.int32(self.programs))

        @pl.loop(jnp.int32(0), turns)
        def _(turn: Array) -> None:
            tile = program + turn * self.programs
            work(turn * self.steps, lax.rem(tile, down) * MOSAIC_LINES, lax.div(tile, down) * self.width)

        return turns * self.steps

    def halves_at(self, weights: list[Ref], column: Array) -> list[tuple[Ref, Any, Any]]:
        """Give the weight of each half of a tile, the half's columns in that weight, and those in the tile."""
        second = self.across * self.width * (len(weights) == 1)
        return [
            (weights[-half], pl.ds(column + half * second, self.width), pl.ds(half * self.width, self.width))
            for half in range(self.halves)
        ]


def multiply(
    x: Float[Array, "lines inputs"] | Scaled,
    weights: list[Any],
    onto: Float[Array, "lines outputs"] | None,
    *,
    dtype: DTypeLike,
    gated: bool,
    tiles: MosaicProductTiles,
    interpret: bool,
) -> Float[Array, "lines outputs"]:
    """The tiles must divide the outputs and the inputs, and `SIDE` the lines."""
    if interpret and onto is not None:  # The interpreter has no copies that add.
        return onto + multiply(x, weights, None, dtype=dtype, gated=gated, tiles=tiles, interpret=True)
    operand, (columns, stages), halves = x.values if isinstance(x, Scaled) else x, tiles, 1 + gated
    (lines, inputs), depth = operand.shape, LINE_BYTES // operand.dtype.itemsize
    down, across = pl.cdiv(lines, MOSAIC_LINES), sum(map(outputs_of, weights)) // columns
    plan = _Plan(stages, columns // halves, halves, onto is not None, down, across, inputs // depth)
    shared = _Shared(
        tiles_of((stages, MOSAIC_LINES, depth), operand.dtype),
        tiles_of(
            (stages, *((columns, depth) if isinstance(x, Scaled) else (halves, depth, plan.width))), operand.dtype
        ),
        Queue.request(stages, copies=1 + halves, users=THREADS),
        tiles_of((THREADS, LEAVING, SIDE, LINE_BYTES // jnp.dtype(dtype).itemsize), dtype),
        plgpu.SMEM((THREADS, columns), jnp.float32),
        plgpu.Barrier(num_arrivals=halves, num_barriers=THREADS),
    )
    grid = {"program": plan.programs}
    run = partial(launch, shared=[shared], name="matrix_product", grid=grid, threads=THREADS + 1, interpret=interpret)
    if onto is None:
        return run(partial(_program, plan=plan), jax.ShapeDtypeStruct((lines, across * plan.width), dtype))(x, weights)
    result = jax.new_ref(onto)
    run(lambda x, weights, shared: _program(x, weights, result, shared, plan=plan), ())(x, weights)
    return jax.freeze(result)


def _program(x: Ref, weights: list[Ref], result: Ref, shared: _Shared, *, plan: _Plan) -> None:
    queue, thread = Queue(*shared.queue, plan.stages), lax.axis_index("thread")
    shared = shared._replace(queue=queue)

    @pl.when(thread == THREADS)
    def _() -> None:
        divide_registers(fetching=True)
        queue.close(plan.each_tile(partial(_fetch, x, weights, shared, plan)))

    @pl.when(thread < THREADS)
    def _() -> None:
        divide_registers(fetching=False)
        plan.each_tile(partial(_compute, x, weights, result, shared, plan))
        plgpu.wait_smem_to_gmem(0)


def _fetch(x: Ref, weights: list[Ref], shared: _Shared, plan: _Plan, first: Array, line: Array, column: Array) -> None:
    narrow, depth = isinstance(x, Scaled), shared.lines.shape[2]

    @pl.loop(0, plan.steps)
    def _(step: Array) -> None:
        (stage, filled), along = shared.queue.claim(first + step), pl.ds(step * depth, depth)
        source = (x.values if narrow else x).at[pl.ds(line, MOSAIC_LINES), along]
        plgpu.copy_gmem_to_smem(source, shared.lines.at[stage], filled)
        for half, (weight, there, here) in enumerate(plan.halves_at(weights, column)):
            source = weight.values.at[there, along] if narrow else weight.at[along, there]
            plgpu.copy_gmem_to_smem(source, shared.weights.at[stage, here if narrow else half], filled)


def _sums(shared: _Shared, plan: _Plan, first: Array, *, narrow: bool) -> list[Array]:
    """Give this thread's lines of a tile. In 8 bits both halves are one product, which reads the lines only once."""
    queue, lines = shared.queue, pl.ds(lax.axis_index("thread") * SIDE, SIDE)

    def accumulate(*sums: Ref) -> list[Array]:
        @pl.loop(0, plan.steps)
        def _(step: Array) -> None:
            stage = queue.take(first + step)
            for half, total in enumerate(sums):
                weights = shared.weights.at[stage].T if narrow else shared.weights.at[stage, half]
                plgpu.wgmma(total, shared.lines.at[stage, lines], weights)
            # This step's products run on, while the stage of the one before is handed back.
            plgpu.wgmma_wait(len(sums))
            pl.when(step > 0)(lambda: queue.release(queue.stage(first + step - 1)))

        totals = [total[...] for total in sums]
        queue.release(queue.stage(first + plan.steps - 1))
        return totals

    if narrow:
        return pl.run_scoped(accumulate, plgpu.ACC((SIDE, plan.halves * plan.width), jnp.int32))
    return pl.run_scoped(accumulate, *[plgpu.ACC((SIDE, plan.width), jnp.float32)] * plan.halves)


def _compute(
    x: Ref, weights: list[Ref], result: Ref, shared: _Shared, plan: _Plan, first: Array, line: Array, column: Array
) -> None:
    narrow, thread = isinstance(x, Scaled), lax.axis_index("thread")
    line, piece, lines = line + thread * SIDE, shared.results.shape[3], result.shape[0]
    if narrow:
        line_scales = load_along(x.scales.at[pl.ds(jnp.minimum(line, lines - SIDE), SIDE)], 0)
        for weight, there, here in plan.halves_at(weights, column):
            plgpu.copy_gmem_to_smem(
                weight.scales.at[there], shared.scales.at[thread, here], shared.scales_arrived.at[thread]
            )
    totals = _sums(shared, plan, first, narrow=narrow)
    if narrow:
        plgpu.barrier_wait(shared.scales_arrived.at[thread])

    def piece_of(half: int, start: int) -> Array:
        if not narrow:
            return totals[half][:, start : start + piece]
        start += half * plan.width
        values = totals[0][:, start : start + piece].astype(jnp.float32)
        scales = load_along(shared.scales.at[thread, pl.ds(start, piece)], 1)
        return values * spread(line_scales, 0, values.shape) * spread(scales, 1, values.shape)

    @pl.when(line < lines)
    def _() -> None:
        for index, start in enumerate(range(0, plan.width, piece)):
            values, leaving = piece_of(0, start), shared.results.at[thread, index % LEAVING]
            if plan.halves > 1:  # This form of SiLU takes one special function, and the usual one two.
                values = values * 0.5
                values = (values + values * jnp.tanh(values)) * piece_of(1, start)
            plgpu.wait_smem_to_gmem(LEAVING - 1 if index else 0, wait_read_only=True)
            leaving[...] = values.astype(leaving.dtype)
            plgpu.commit_smem()
            target = result.at[pl.ds(line, SIDE), pl.ds(column + start, piece)]
            plgpu.copy_smem_to_gmem(leaving, target, reduction_op="add" if plan.adds else None)
