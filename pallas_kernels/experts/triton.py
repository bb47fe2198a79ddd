"""On a GPU, a program multiplies one tile of sorted tokens by some columns of its expert's matrix."""

from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.experts.sorting import NOBODY, Sorted, sort_by_expert
from pallas_kernels.experts.xla import MOST_LINES, lines_for
from pallas_kernels.tiles import ExpertTiles, expert_tiles
from pallas_kernels.triton_ops import Ref, Span, gather, launch, load, part_of, product, silu, split, store

SUMMED_COLUMNS = 1024


def routed_mlp(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens chosen"],
    shares: Float[Array, "tokens chosen"],
    gate_up: Float[Array, "experts gates_and_ups width"],
    down: Float[Array, "experts width inner"],
    *,
    exact: bool,
    interpret: bool,
) -> Float[Array, "tokens width"]:
    # Reading the matrices takes longer than multiplying, so a tile should hold all of an expert's tokens.
    lines = MOST_LINES if exact else lines_for(2 * chosen.size, len(down), exact=False)
    order = sort_by_expert(chosen, len(down), lines)
    multiply = partial(_grouped_product, order=order, tiles=expert_tiles(x.dtype.itemsize), interpret=interpret)
    inner = multiply(x, gate_up, x.dtype, gated=True)
    return launch(
        _unsort,
        ShapeDtypeStruct(x.shape, jnp.float32),
        name="experts_sum",
        grid=(pl.cdiv(x.shape[1], SUMMED_COLUMNS), len(x)),
        warps=4,
        stages=1,
        interpret=interpret,
    )(multiply(inner, down, x.dtype, gated=False), order.place, shares)


def _unsort(results: Ref, places: Ref, shares: Ref, total: Ref) -> None:
    """Sum some columns of one token's results by their shares, in the order of its choices."""
    columns, token = part_of(total.shape[1], SUMMED_COLUMNS, pl.program_id(0)), pl.program_id(1)

    def weighed(choice: int) -> Array:
        place = load(places, token, choice)
        own = load(results, jnp.maximum(place, 0), columns._replace(valid=columns.valid_where(place != NOBODY)))
        return own.astype(jnp.float32) * load(shares, token, choice)

    store(total, token, columns, value=sum(map(weighed, range(1, places.shape[1])), start=weighed(0)))


def _grouped_product(
    x: Float[Array, "lines inputs"],
    matrices: Float[Array, "experts outputs inputs"],
    dtype: DTypeLike,
    *,
    gated: bool,
    order: Sorted,
    tiles: ExpertTiles,
    interpret: bool,
) -> Float[Array, "sorted_lines columns"]:
    """The `gated` product reads tokens where they lie and applies the gate. The other reads sorted lines."""
    parts = 2 if gated else 1
    outputs, columns = matrices.shape[1] // parts, tiles.columns // parts
    return launch(
        partial(_multiply, gated=gated, columns=columns, depth=tiles.depth),
        ShapeDtypeStruct((order.token.size, outputs), dtype),
        name="experts_up" if gated else "experts_down",
        # The columns come first, so that programs which read the same tokens or the same expert run together.
        grid=(pl.cdiv(outputs, columns), len(order.expert)),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(x, matrices, order.expert, order.token)


def _multiply(
    x: Ref, matrices: Ref, experts: Ref, tokens: Ref, result: Ref, *, gated: bool, columns: int, depth: int
) -> None:
    inputs, outputs, lines = x.shape[1], result.shape[1], tokens.shape[1]
    own_columns, tile = part_of(outputs, columns, pl.program_id(0)), pl.program_id(1)
    expert = load(experts, tile)

    @pl.when(expert != NOBODY)
    def _() -> None:
        token = load(tokens, tile, Span(0, lines))
        own_lines = Span(tile * lines, lines, token != NOBODY)
        parts = [
            own_columns._replace(start=start + own_columns.start) for start in range(0, matrices.shape[1], outputs)
        ]

        def step(index: Array, sums: list[Array]) -> list[Array]:
            along = part_of(inputs, depth, index)
            left = split(gather(x, token, token != NOBODY, along) if gated else load(x, own_lines, along), 3)
            return [
                product(left, split(load(matrices, expert, part, along), 3), contract=(1, 1), onto=total)
                for part, total in zip(parts, sums, strict=True)
            ]

        zeros = [jnp.zeros((lines, columns), jnp.float32)] * len(parts)
        value, *up = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(inputs, depth)), step, zeros)
        if gated:
            value = silu(value) * up[0]
        store(result, own_lines, own_columns, value=value)
