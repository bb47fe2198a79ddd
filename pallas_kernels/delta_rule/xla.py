"""In plain XLA, the gated delta rule runs one chunk after another, with all heads at once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from pallas_kernels.tables import NO_SLOT, ChunkTable

_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
States = Float[Array, "slots value_heads key_size value_size"]
State = Float[Array, "value_heads key_size value_size"]


class _Tokens(NamedTuple):
    query: Float[Array, "tokens key_heads key_size"]
    key: Float[Array, "tokens key_heads key_size"]
    value: Float[Array, "tokens value_heads value_size"]
    log_decay: Float[Array, "tokens value_heads"]
    beta: Float[Array, "tokens value_heads"]


def delta_rule(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    states: States,
    *,
    static_bounds: bool = False,
) -> tuple[Float[Array, "tokens value_heads value_size"], States]:
    """`static_bounds` gives a loop that has a reverse derivative, and that takes as long as the table has room."""
    count, size = len(query), table.chunk_size
    table = jax.tree.map(jnp.asarray, table)
    tokens = _Tokens(query, key, value, log_decay, beta)
    output = jnp.zeros((count + size, *value.shape[1:]), jnp.float32)  # The last chunk writes a whole window too.
    if count == 0:
        return output[:0], states

    def load(states: States, slot: Array) -> State:
        return jnp.where(slot == NO_SLOT, 0, lax.dynamic_index_in_dim(states, jnp.maximum(slot, 0), keepdims=False))

    def advance(chunk: Array, state: State, output: Array) -> tuple[Callable[[State], State], Array]:
        start = table.chunk_start[chunk]
        real = jnp.arange(size) < table.chunk_length[chunk]
        continues = jnp.tri(size, dtype=bool)
        if table.subtree_end is not None:
            in_subtree = start + jnp.arange(size)[:, None] < _window(table.subtree_end, start, real)
            # Padding continues every token, since the last line's decays lead to the next state.
            continues &= in_subtree | ~real[:, None]
        result, carry_over = _chunk(state, _Tokens(*(_window(x, start, real) for x in tokens)), continues)
        result = jnp.where(real[:, None, None], result, lax.dynamic_slice_in_dim(output, start, size))
        return carry_over, lax.dynamic_update_slice_in_dim(output, result, start, 0)

    if static_bounds:
        begins = jnp.searchsorted(table.segment_chunks, jnp.arange(len(table.chunk_start)), side="right") - 1
        begins = jnp.minimum(begins, len(table.segment_source) - 1)

        def fixed_step(carry: tuple[State, Array, States], chunk: Array) -> tuple[tuple[State, Array, States], None]:
            state, output, states = carry
            segment, target = begins[chunk], table.chunk_target[chunk]
            state = jnp.where(
                table.segment_chunks[segment] == chunk, load(states, table.segment_source[segment]), state
            )
            carry_over, output = advance(chunk, state, output)
            state = carry_over(state)
            states = states.at[jnp.where(target == NO_SLOT, len(states), target)].set(state, mode="drop")
            return (state, output, states), None

        carry = (jnp.zeros(states.shape[1:], jnp.float32), output, states)
        _, output, states = lax.scan(fixed_step, carry, jnp.arange(len(table.chunk_start)))[0]
        return output[:count], states

    def step(end: Array, chunk: Array, carry: tuple[State, Array, States]) -> tuple[State, Array, States]:
        state, output, states = carry
        carry_over, output = advance(chunk, state, output)
        target = table.chunk_target[chunk]
        # Nothing reads the state after a leaf, and each option of a question is one.
        state = _only_if((chunk + 1 < end) | (target != NO_SLOT), carry_over, state)
        states = _only_if(
            target != NO_SLOT, lambda pool: lax.dynamic_update_index_in_dim(pool, state, target, 0), states
        )
        return state, output, states

    def run_segment(segment: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        output, states = carry
        state = load(states, table.segment_source[segment])
        first, end = table.segment_chunks[segment], table.segment_chunks[segment + 1]
        return lax.fori_loop(first, end, partial(step, end), (state, output, states))[1:]

    output, states = lax.fori_loop(0, table.level_segments[-1], run_segment, (output, states))
    return output[:count], states


def _only_if(wanted: Array, change: Callable[[Array], Array], array: Array) -> Array:
    """This is a loop of one step or none, since a conditional would copy the array."""
    return lax.fori_loop(0, wanted.astype(jnp.int32), lambda _, array: change(array), array)


def _chunk(
    state: State, tokens: _Tokens, continues: Bool[Array, "chunk chunk"]
) -> tuple[Float[Array, "chunk value_heads value_size"], Callable[[State], State]]:
    """Give a chunk's output, and the step from the state before it to the state after it.

    With `D[i, j]` the decay from token `j` to a token `i` that continues it, and `G` the decay from the chunk's start:

    `A = tril(β k kᵀ ∘ D, -1)`, `U = (I + A)⁻¹ β (v - G k S)`, `o = G q S + tril(q kᵀ ∘ D) U`,
    `S ← G[-1] S + (D[-1] k)ᵀ U`.
    """
    size = len(tokens.query)
    group = tokens.value.shape[1] // tokens.key.shape[1]
    query, key, value, log_decay, beta = (x.swapaxes(0, 1).astype(jnp.float32) for x in tokens)
    row, column = jnp.arange(size)[:, None], jnp.arange(size)
    # Summed from each column's own start: a difference of running sums loses small decays beside large ones.
    between = _product("im,hmj->hij", continues * 1.0, jnp.where(row > column, log_decay[..., None], 0))
    decay = jnp.where(continues, jnp.exp(between), 0)
    from_start = jnp.exp(between[..., :1] + jnp.where(continues[:, :1], log_decay[:, :1, None], 0))

    def overlap(lines: Array) -> Array:
        return jnp.repeat(_product("hid,hjd->hij", lines, key), group, axis=0) * decay

    def recalled(lines: Array) -> Array:
        return from_start * _product("hid,hdv->hiv", jnp.repeat(lines, group, axis=0), state)

    inverse = _unit_lower_inverse(overlap(key) * beta[..., None])
    update = _product("hij,hjv->hiv", inverse, beta[..., None] * (value - recalled(key)))
    output = recalled(query) + _product("hij,hjv->hiv", overlap(query), update)
    faded = jnp.repeat(key, group, axis=0) * decay[:, -1, :, None]

    def carry_over(state: State) -> State:
        # Tied to the state, or the compiler would move the product out of the loop that is there to skip it.
        state, columns = lax.optimization_barrier((state, faded.swapaxes(1, 2)))
        return from_start[:, -1:] * state + _product("hdi,hiv->hdv", columns, update)

    return output.swapaxes(0, 1), carry_over


def _unit_lower_inverse(lower: Float[Array, "heads chunk chunk"]) -> Float[Array, "heads chunk chunk"]:
    """`(I + tril(lower, -1))⁻¹`. Each step inverts diagonal blocks twice as large, so repeated keys cannot blow up."""
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def coupling(level: int) -> Array:
        return jnp.where(((row ^ column) >> level == 1) & (row > column), lower, 0)

    inverse = jnp.eye(size, dtype=jnp.float32) - coupling(0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product("hij,hjk->hik", _product("hij,hjk->hik", inverse, coupling(level)), inverse)
    return inverse


def _window(array: Array, start: Array, real: Array) -> Array:
    """Lines outside the chunk read as zeros, which leave the state as it was."""
    lines = jnp.take(array, start + jnp.arange(len(real)), axis=0, mode="clip")
    return jnp.where(real.reshape(-1, *[1] * (array.ndim - 1)), lines, 0)
