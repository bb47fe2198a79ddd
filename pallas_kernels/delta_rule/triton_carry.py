"""Carry states, or their slopes, from chunk to chunk. A program takes some columns of one head through all of them."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.triton_ops import Ref, barrier, launch, leading, load, part_of, product, side_for, split, store

COLUMNS, LINES_AT_ONCE = 32, 32


class Steps(NamedTuple):
    """From a state `S`, a step gives the lines `L = base + left S`, and the state `fade S + rightᵀ L`."""

    left: Any
    base: Any
    right: Any
    fade: Any


def carry(
    steps: Steps,
    pool: Float[Array, "states heads key_size value_size"],
    sources: Int[Array, " chunks"],
    targets: Int[Array, " chunks"],
    *,
    backwards: bool,
    terms: int,
    interpret: bool,
) -> tuple[Array, Array, Array]:
    """Add each step's new state to its target. Give the lines, the state that each step started from, and the pool."""
    _, heads, _, value_size = pool.shape
    shapes = steps.base.shape, (len(sources), *pool.shape[1:]), pool.shape
    return launch(
        partial(_program, backwards=backwards, terms=terms, interpret=interpret),
        tuple(ShapeDtypeStruct(shape, jnp.float32) for shape in shapes),
        name="delta_carry",
        grid=(pl.cdiv(value_size, COLUMNS), heads),
        warps=8,
        stages=2,
        interpret=interpret,
        aliases={0: 2},
    )(pool, steps, sources, targets)


def _program(
    _aliased_pool: Ref,
    steps: Steps,
    sources: Ref,
    targets: Ref,
    lines: Ref,
    before: Ref,
    pool: Ref,
    *,
    backwards: bool,
    terms: int,
    interpret: bool,
) -> None:
    (chunks, _, count, key_size), head = steps.left.shape, pl.program_id(1)
    # The start is a traced zero, since newer Pallas refuses a fixed slice that overhangs, even under a mask.
    rows, columns = leading(head * 0, side_for(key_size), key_size), part_of(pool.shape[3], COLUMNS, pl.program_id(0))

    def step(index: Array, _: None) -> None:
        chunk = chunks - 1 - index if backwards else index
        # Other threads of this program may have only just written the source.
        barrier(interpret=interpret)
        state, target = load(pool, load(sources, chunk), head, rows, columns), load(targets, chunk)
        store(before, chunk, head, rows, columns, value=state)
        total = load(pool, target, head, rows, columns) + load(steps.fade, chunk, head) * state
        parts = split(state, terms)

        def some_lines(part: Array, total: Array) -> Array:
            own = part_of(count, LINES_AT_ONCE, part)
            left, right = (split(load(ref, chunk, head, own, rows), terms) for ref in (steps.left, steps.right))
            result = product(left, parts, onto=load(steps.base, chunk, head, own, columns))
            store(lines, chunk, head, own, columns, value=result)
            return product(right, split(result, terms), contract=(0, 0), onto=total)

        total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(count, LINES_AT_ONCE)), some_lines, total)
        store(pool, target, head, rows, columns, value=total)

    lax.fori_loop(jnp.int32(0), jnp.int32(chunks), step, None)
