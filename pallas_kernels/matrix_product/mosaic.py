"""On Hopper, each core works through its share of a product's tiles, while one thread fetches their operands ahead.

Its weights have a line for each output, in 8 bits or in 16. Copies stop at an array's edges, so tiles may overhang.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matrix_product.operands import Scaled, Transposed, outputs_of
from pallas_kernels.matrix_product.tiles import CORES, LINE_BYTES, MosaicProductTiles
from pallas_kernels.mosaic_ops import Queue, Ref, divide_registers, launch, load_along, plgpu, spread, tiles_of
from pallas_kernels.tiles import SIDE

LEAVING = 2
"""So many pieces of a thread's result can be on their way to memory at once."""
SHARED_BYTES, MOST_STAGES = 220 * 1024, 12


class _Shared(NamedTuple):
    lines: Ref
    weights: Ref
    queue: Ref
    results: Ref
    scales: Ref
    scales_arrived: Ref


class _Plan(NamedTuple):
    stages: int
    threads: int
    width: int
    """A tile has so many columns of the result."""
    halves: int
    """A gated tile has as many columns of the gate beside them."""
    adds: bool
    outputs: int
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
            work(turn * self.steps, lax.rem(tile, down) * self.threads * SIDE, lax.div(tile, down) * self.width)

        return turns * self.steps

    def halves_at(self, weights: list[Ref], column: Array) -> list[tuple[Ref, Any, Any]]:
        """Give the weight of each half of a tile, the half's columns in that weight, and those in the tile."""
        second = self.outputs * (len(weights) == 1)
        return [
            (weights[-half], pl.ds(column + half * second, self.width), pl.ds(half * self.width, self.width))
            for half in range(self.halves)
        ]


def multiply(
    x: Float[Array, "lines inputs"] | Scaled,
    weights: list[Transposed] | list[Scaled],
    onto: Float[Array, "lines outputs"] | None,
    *,
    dtype: DTypeLike,
    gated: bool,
    tiles: MosaicProductTiles,
    interpret: bool,
) -> Float[Array, "lines outputs"]:
    """`SIDE` must divide the lines."""
    if interpret and onto is not None:  # The interpreter has no copies that add.
        return onto + multiply(x, weights, None, dtype=dtype, gated=gated, tiles=tiles, interpret=True)
    operand, (threads, columns), halves = x.values if isinstance(x, Scaled) else x, tiles, 1 + gated
    (lines, inputs), size = operand.shape, operand.dtype.itemsize
    depth = tiles.step_bytes(inputs * size) // size
    outputs, width = sum(map(outputs_of, weights)) // halves, columns // halves
    results = _leaving(threads, width, outputs, dtype)
    room = SHARED_BYTES - math.prod(results.shape) * jnp.dtype(dtype).itemsize
    stages = min(room // ((threads * SIDE + columns) * depth * size), MOST_STAGES)
    counts = pl.cdiv(lines, threads * SIDE), pl.cdiv(outputs, width), inputs // depth
    plan = _Plan(stages, threads, width, halves, onto is not None, outputs, *counts)
    shared = _Shared(
        tiles_of((stages, threads * SIDE, depth), operand.dtype),
        tiles_of((stages, columns, depth), operand.dtype),
        Queue.request(stages, copies=1 + halves, users=threads),
        results,
        plgpu.SMEM((threads, halves, 256 // halves), jnp.float32),
        plgpu.Barrier(num_arrivals=halves, num_barriers=threads),
    )
    grid = {"program": plan.programs}
    run = partial(launch, shared=[shared], name="matrix_product", grid=grid, threads=threads + 1, interpret=interpret)
    if onto is None:
        return run(partial(_program, plan=plan), jax.ShapeDtypeStruct((lines, outputs), dtype))(x, weights)
    result = jax.new_ref(onto)
    run(lambda x, weights, shared: _program(x, weights, result, shared, plan=plan), ())(x, weights)
    return jax.freeze(result)


def _leaving(threads: int, width: int, outputs: int, dtype: DTypeLike) -> Any:
    """Ask for the shared memory through which results leave: in pieces that span the banks, or else whole."""
    size = jnp.dtype(dtype).itemsize
    widest = math.gcd(width, LINE_BYTES // size)
    piece = math.gcd(widest, outputs)
    # The compiler lays a whole tile out in the widest blocks, and a copy needs those to divide the outputs.
    if piece == widest and 2 * piece * size < LINE_BYTES:
        return plgpu.SMEM((threads, 1, SIDE, width), dtype)
    return tiles_of((threads, LEAVING, SIDE, piece), dtype)


def _program(x: Ref, weights: list[Ref], result: Ref, shared: _Shared, *, plan: _Plan) -> None:
    queue, thread = Queue(*shared.queue, plan.stages), lax.axis_index("thread")
    shared = shared._replace(queue=queue)

    def fetch_all() -> None:
        queue.close(plan.each_tile(partial(_fetch, x, weights, shared, plan)))

    @pl.when(thread == plan.threads)
    def _() -> None:
        divide_registers(fetching=True, multiplying=plan.threads)
        # All four warps would meet at a barrier before each copy.
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(fetch_all))

    @pl.when(thread < plan.threads)
    def _() -> None:
        divide_registers(fetching=False, multiplying=plan.threads)
        plan.each_tile(partial(_compute, x, weights, result, shared, plan))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _fetch(x: Ref, weights: list[Ref], shared: _Shared, plan: _Plan, first: Array, line: Array, column: Array) -> None:
    _, height, depth = shared.lines.shape

    @pl.loop(0, plan.steps)
    def _(step: Array) -> None:
        (stage, filled), along = shared.queue.claim(first + step), pl.ds(step * depth, depth)
        for weight, there, here in plan.halves_at(weights, column):
            plgpu.copy_gmem_to_smem(weight.values.at[there, along], shared.weights.at[stage, here], filled)
        source = (x.values if isinstance(x, Scaled) else x).at[pl.ds(line, height), along]
        plgpu.copy_gmem_to_smem(source, shared.lines.at[stage], filled)


def _sums(shared: _Shared, plan: _Plan, first: Array, dtype: DTypeLike) -> Array:
    """Give this thread's lines of a tile. Both halves are one product, which reads the lines only once."""
    queue, lines = shared.queue, pl.ds(lax.axis_index("thread") * SIDE, SIDE)

    def accumulate(total: Ref) -> Array:
        @pl.loop(0, plan.steps)
        def _(step: Array) -> None:
            stage = queue.take(first + step)
            plgpu.wgmma(total, shared.lines.at[stage, lines], shared.weights.at[stage].T)
            # This step's product runs on, while the stage of the one before is handed back.
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: queue.release(queue.stage(first + step - 1)))

        sums = total[...]
        queue.release(queue.stage(first + plan.steps - 1))
        return sums

    return pl.run_scoped(accumulate, plgpu.ACC((SIDE, plan.halves * plan.width), dtype))


def _compute(
    x: Ref, weights: list[Ref], result: Ref, shared: _Shared, plan: _Plan, first: Array, line: Array, column: Array
) -> None:
    narrow, thread = isinstance(x, Scaled), lax.axis_index("thread")
    line, (_, turns, _, piece), lines = line + thread * SIDE, shared.results.shape, result.shape[0]
    if narrow:
        line_scales = load_along(x.scales.at[pl.ds(jnp.minimum(line, lines - SIDE), SIDE)], 0)
        for half, (weight, there, _) in enumerate(plan.halves_at(weights, column)):
            here = shared.scales.at[thread, half, pl.ds(0, plan.width)]
            plgpu.copy_gmem_to_smem(weight.scales.at[there], here, shared.scales_arrived.at[thread])
    sums = _sums(shared, plan, first, jnp.int32 if narrow else jnp.float32)
    if narrow:
        plgpu.barrier_wait(shared.scales_arrived.at[thread])

    def piece_of(half: int, start: int) -> Array:
        values = sums[:, half * plan.width + start : half * plan.width + start + piece].astype(jnp.float32)
        if not narrow:
            return values
        scales = load_along(shared.scales.at[thread, half, pl.ds(start, piece)], 1)
        return values * spread(line_scales, 0, values.shape) * spread(scales, 1, values.shape)

    @pl.when(line < lines)
    def _() -> None:
        for index, start in enumerate(range(0, plan.width, piece)):
            values, leaving = piece_of(0, start), shared.results.at[thread, index % turns]
            if plan.halves > 1:  # This form of SiLU takes one special function, and the usual one two.
                values = values * 0.5
                values = (values + values * jnp.tanh(values)) * piece_of(1, start)
            plgpu.wait_smem_to_gmem(turns - 1 if index else 0, wait_read_only=True)
            leaving[...] = values.astype(leaving.dtype)
            plgpu.commit_smem()
            target = result.at[pl.ds(line, SIDE), pl.ds(column + start, piece)]
            plgpu.copy_smem_to_gmem(leaving, target, reduction_op="add" if plan.adds else None)
