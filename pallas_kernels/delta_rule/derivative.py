"""A GPU differentiates the delta rule in this form: all chunks at once in XLA, and one kernel from state to state.

With the letters of `solved.py`, and `G` the decay from a chunk's start: `M = X v - X G k S`,
`o = G q S + tril(q kᵀ ∘ D) M`, and `S ← G[-1] S + (D[-1] k)ᵀ M`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.solved import coarse_and_fine
from pallas_kernels.delta_rule.triton_carry import Steps, carry
from pallas_kernels.delta_rule.xla import States, unit_lower_inverse
from pallas_kernels.tables import NO_SLOT, ChunkTable


def delta_rule(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    states: States,
    *,
    interpret: bool,
) -> tuple[Float[Array, "tokens value_heads value_size"], States]:
    """It takes as long as the table has room."""
    table, size, narrow = jax.tree.map(jnp.asarray, table), table.chunk_size, query.dtype.itemsize == 2
    product = partial(jnp.einsum, precision=lax.Precision.HIGH if narrow else lax.Precision.HIGHEST)
    real = jnp.arange(size) < table.chunk_length[:, None]
    at = jnp.where(real, table.chunk_start[:, None] + jnp.arange(size), len(query))
    continues = jnp.broadcast_to(jnp.tri(size, dtype=bool), (len(at), size, size))
    if table.subtree_end is not None:
        # Padding continues every token, since the last line's decays lead to the next state.
        continues &= (at[:, :, None] < table.subtree_end[at][:, None]) | ~real[:, :, None]
    continues, output = continues[:, None], jnp.zeros(value.shape, jnp.float32)
    query, key, value, log_decay, beta = (
        part.at[at].get(mode="fill", fill_value=0, unique_indices=True).swapaxes(1, 2).astype(jnp.float32)
        for part in (query, key, value, log_decay, beta)
    )

    def by_value_heads(x: Array) -> Array:
        return jnp.repeat(x, value.shape[1] // key.shape[1], axis=1)

    coarse, fine = (jnp.where(continues, part[:, :, None], 0).sum(3) for part in coarse_and_fine(log_decay, jnp.round))
    between = (coarse[..., None] - coarse[:, :, None]) + (fine[..., None] - fine[:, :, None])
    decay, from_start = jnp.exp(jnp.where(continues, between, -jnp.inf)), jnp.exp(coarse + fine)[..., None]
    with_keys, overlap = (by_value_heads(product("chid,chjd->chij", x, key)) * decay for x in (key, query))
    solved = _inverse(with_keys * beta[..., None], product) * beta[:, :, None]
    query, key = by_value_heads(query), by_value_heads(key)

    steps = Steps(
        left=jnp.concatenate([-product("chij,chjd->chid", solved, from_start * key), from_start * query], axis=2),
        base=_with_zeros_below(product("chij,chjv->chiv", solved, value)),
        right=_with_zeros_below(key * decay[:, :, -1, :, None]),
        fade=from_start[:, :, -1, 0],
    )
    lines, after = _carried(steps, states, _parents(table, len(states)), 2 if narrow else 3, interpret)
    result = lines[:, :, size:] + product("chij,chjv->chiv", overlap, lines[:, :, :size])
    targets = jnp.where(table.chunk_target == NO_SLOT, len(states), table.chunk_target)
    return (
        output.at[at].set(result.swapaxes(1, 2), mode="drop", unique_indices=True),
        states.at[targets].set(after, mode="drop", unique_indices=True) if len(states) else states,
    )


def _with_zeros_below(matrices: Array) -> Array:
    return jnp.concatenate([matrices, jnp.zeros_like(matrices)], axis=2)


def _parents(table: ChunkTable, slots: int) -> Int[Array, " chunks"]:
    """Number the state before each chunk. A zero state comes first, then the slots, then the state after each chunk."""
    chunk = jnp.arange(len(table.chunk_start))
    segment = jnp.minimum((table.segment_chunks <= chunk[:, None]).sum(1) - 1, len(table.segment_source) - 1)
    source = table.segment_source[segment]
    writes = (table.chunk_target == source[:, None]) & (source[:, None] != NO_SLOT) & (chunk < chunk[:, None])
    first = jnp.where(writes.any(1), 1 + slots + writes.argmax(1), source - NO_SLOT)
    parents = jnp.where(table.segment_chunks[segment] == chunk, first, slots + chunk)
    return jnp.where(table.chunk_length > 0, parents, 0).astype(jnp.int32)


@partial(jax.custom_jvp, nondiff_argnums=[1])
def _inverse(lower: Float[Array, "chunks heads chunk chunk"], product: Any) -> Float[Array, "chunks heads chunk chunk"]:
    return unit_lower_inverse(lower.reshape(-1, *lower.shape[2:]), product).reshape(lower.shape)


@_inverse.defjvp
def _change_of_inverse(product: Any, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse, multiply = _inverse(*primals, product), partial(product, "chij,chjk->chik")
    return inverse, -multiply(multiply(inverse, jnp.tril(tangents[0], -1)), inverse)


@partial(jax.custom_vjp, nondiff_argnums=[3, 4])
def _carried(steps: Steps, states: States, parents: Array, terms: int, interpret: bool) -> tuple[Array, Array]:
    """Give each step's lines, and the state after it."""
    return _carry_forwards(steps, states, parents, terms, interpret)[0]


def _carry_forwards(steps: Steps, states: States, parents: Array, terms: int, interpret: bool) -> tuple[Any, Any]:
    own = 1 + len(states) + jnp.arange(len(parents), dtype=jnp.int32)
    pool = jnp.pad(states, [(1, len(parents)), *[(0, 0)] * 3])
    lines, before, pool = carry(steps, pool, parents, own, backwards=False, terms=terms, interpret=interpret)
    return (lines, pool[1 + len(states) :]), (steps, parents, own, lines, before, jnp.zeros((len(states), 0)))


def _carry_backwards(terms: int, interpret: bool, kept: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    """The slopes take the same steps in reverse, with the left and right matrices swapped."""
    (steps, parents, own, lines, before, slots), (of_lines, of_states) = kept, cotangents
    pool = jnp.pad(of_states, [(1 + len(slots), 0), *[(0, 0)] * 3])
    swapped = Steps(steps.right, of_lines, steps.left, steps.fade)
    of_lines, of_after, pool = carry(swapped, pool, own, parents, backwards=True, terms=terms, interpret=interpret)
    product = partial(
        jnp.einsum, "chiv,chdv->chid", precision=lax.Precision.HIGH if terms < 3 else lax.Precision.HIGHEST
    )
    of_steps = Steps(product(of_lines, before), of_lines, product(lines, of_after), (before * of_after).sum((2, 3)))
    return of_steps, pool[1 : 1 + len(slots)], None


_carried.defvjp(_carry_forwards, _carry_backwards)
