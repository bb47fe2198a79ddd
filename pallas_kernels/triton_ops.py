"""The kernels are built from a launch, masked access to tiles of a matrix, and products of a stated accuracy."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated", category=DeprecationWarning)

Ref = Any
"""A kernel sees an array in device memory as this."""
Terms = Sequence[Float[Array, "..."]]
"""A matrix is held as a sum of 16-bit matrices, largest first. Each bfloat16 term holds eight more bits of it."""

SMALLEST_SIDE = 16  # The tensor cores multiply nothing smaller.


def launch(
    body: Callable[..., None],
    outputs: Any,
    *,
    name: str,
    grid: tuple[int, ...],
    warps: int,
    stages: int,
    interpret: bool,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """Every program of `grid` gets each array whole."""
    return pl.pallas_call(
        body,
        outputs,
        name=name,
        grid=grid,
        input_output_aliases=aliases or {},
        interpret=interpret,
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
    )


def side_for(length: int) -> int:
    """Give the smallest side of a tile that holds `length`."""
    return max(SMALLEST_SIDE, pl.next_power_of_2(length))


def as_matrix(array: Array) -> Array:
    """Lay heads side by side, which moves nothing in memory."""
    return array.reshape(array.shape[0], -1)


class Span(NamedTuple):
    """A span is one side of a tile. Memory is touched only where `valid` holds; None means everywhere."""

    start: Array | int
    size: int
    valid: Bool[Array, " size"] | None = None

    def valid_where(self, condition: Bool[Array, "..."]) -> Bool[Array, " size"]:
        return jnp.broadcast_to(condition, self.size) if self.valid is None else self.valid & condition


def leading(start: Array | int, size: int, count: Array | int) -> Span:
    """Make a span whose first `count` places are valid."""
    if isinstance(count, int) and count >= size:
        return Span(start, size)
    return Span(start, size, lax.iota(jnp.int32, size) < count)


def part_of(whole: int, size: int, index: Array) -> Span:
    """Cut `whole` places into spans of `size`, and give one of them. The last may overhang."""
    return leading(index * size, size, whole - index * size if whole % size else size)


def load(ref: Ref, *index: Span | Array | int) -> Array:
    """Places that are not valid read as zeros."""
    slices, mask = _access(index)
    return ref[slices] if mask is None else plt.load(ref.at[slices], mask=mask, other=0)


def gather(ref: Ref, rows: Int[Array, " rows"], wanted: Bool[Array, " rows"] | None, columns: Span) -> Array:
    """Load the same columns of any rows. Rows that are not wanted read as zeros; None wants all."""
    _, mask = _access([Span(0, len(rows), wanted), columns])
    places = columns.start + lax.iota(jnp.int32, columns.size)
    return plt.load(ref.at[rows[:, None], places[None, :]], mask=mask, other=None if mask is None else 0)


def scatter(ref: Ref, rows: Int[Array, " rows"], wanted: Bool[Array, " rows"], columns: Span, value: Array) -> None:
    """Store to the same columns of any rows, which must differ where they are wanted."""
    _, mask = _access([Span(0, len(rows), wanted), columns])
    places = columns.start + lax.iota(jnp.int32, columns.size)
    # The interpreter writes the old values back where the mask is off, so those places must lie outside the array.
    rows, places = (
        jnp.where(wanted, rows, ref.shape[0]),
        places if columns.valid is None else jnp.where(columns.valid, places, ref.shape[1]),
    )
    plt.store(ref.at[rows[:, None], places[None, :]], value.astype(ref.dtype), mask=mask)


def store(ref: Ref, *index: Span | Array | int, value: Array) -> None:
    slices, mask = _access(index)
    if mask is None:
        ref[slices] = value.astype(ref.dtype)
    else:
        plt.store(ref.at[slices], value.astype(ref.dtype), mask=mask)


def _access(index: Sequence[Span | Array | int]) -> tuple[tuple[Any, ...], Array | None]:
    spans = [part for part in index if isinstance(part, Span)]
    mask = None
    for axis, span in enumerate(spans):
        if span.valid is not None:
            valid = lax.broadcast_in_dim(span.valid, [span.size for span in spans], [axis])
            mask = valid if mask is None else mask & valid
    return tuple(pl.ds(part.start, part.size) if isinstance(part, Span) else jnp.int32(part) for part in index), mask


def stride(lane: Array, lanes: int, first: Array | int, end: Array, work: Callable[[Array], None]) -> None:
    """Run this lane's share of the items `first <= i < end`, so that a fixed grid serves any number of them."""
    steps = lax.div(end - first - lane + (lanes - 1), jnp.int32(lanes))
    lax.fori_loop(jnp.int32(0), steps, lambda step, _: work(first + lane + step * lanes), None)


def split(matrix: Float[Array, "..."], count: int, dtype: DTypeLike = jnp.bfloat16) -> Terms:
    """Give at most `count` bfloat16 terms, or else one float16 term, which has 11 bits to bfloat16's 8."""
    if dtype == jnp.float16:
        return [matrix.astype(dtype)]
    if matrix.dtype == jnp.bfloat16:
        return [matrix]
    terms, rest = [], matrix.astype(jnp.float32)
    for _ in range(count - 1):
        # Rounded on the bits, because a compiler may drop a cast to bfloat16 and back.
        bits = (lax.bitcast_convert_type(rest, jnp.int32) + 0x8000) & -0x10000
        rounded = lax.bitcast_convert_type(bits, jnp.float32)
        terms.append(rounded.astype(jnp.bfloat16))
        rest -= rounded
    return [*terms, rest.astype(jnp.bfloat16)]


def product(
    left: Terms, right: Terms, *, contract: tuple[int, int] = (1, 0), onto: Array | None = None
) -> Float32[Array, "rows columns"]:
    """The product is as accurate as the operand with more terms. It is summed in float32, and added to `onto`.

    Left to itself, a float32 product is TF32 on a GPU but exact in interpret mode, so that no test could see its
    error. Products of 16-bit terms run on the tensor cores, and lose the same bits in both.
    """
    axes = (((contract[0],), (contract[1],)), ((), ()))
    pairs = [(i, j) for i in range(len(left)) for j in range(len(right)) if i + j < max(len(left), len(right))]
    parts = (
        lax.dot_general(left[i], right[j], axes, lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
        for i, j in sorted(pairs, key=sum, reverse=True)
    )
    if onto is not None and len(left) == len(right) == 3:
        # The tensor cores truncate as they add, which float32 accuracy cannot afford on a large running sum.
        return onto + sum(parts, start=next(parts))
    return sum(parts, start=next(parts) if onto is None else onto)


def silu(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    return x / (1 + jnp.exp2(x * -math.log2(math.e)))


def quick_silu(x: Float32[Array, "..."], *, interpret: bool) -> Float32[Array, "..."]:
    """This takes half the instructions, since it spends none on subnormal numbers."""
    if interpret:
        return silu(x)
    return x * _instruction("rcp.approx.ftz.f32", 1 + _instruction("ex2.approx.ftz.f32", x * -math.log2(math.e)))


def multiply_add(
    a: Float32[Array, "*shape"], b: Float32[Array, "*shape"], c: Float32[Array, "*shape"], *, interpret: bool
) -> Float32[Array, "*shape"]:
    """XLA does not let Triton join the two steps into one instruction by itself."""
    return a * b + c if interpret else _instruction("fma.rn.f32", a, b, c)


def _instruction(name: str, *operands: Array) -> Array:
    registers = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return plt.elementwise_inline_asm(
        f"{name} {registers};",
        args=operands,
        constraints="=f" + ",f" * len(operands),
        pack=1,
        result_shape_dtypes=[ShapeDtypeStruct(operands[0].shape, jnp.float32)],
    )[0]


def barrier(*, interpret: bool) -> None:
    """Make a program's earlier stores visible to all of its threads. The interpreter has only one."""
    if not interpret:
        plt.debug_barrier()
