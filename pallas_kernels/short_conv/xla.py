"""Run the short convolution in plain XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.loops import map_tokens
from pallas_kernels.short_conv.operands import NO_LINE, UNIT_EPS, Heads, Past, Tails

MEND_TILE = 8


def short_conv(
    x: Float[Array, "tokens columns"],
    past: Past,
    taps: Float[Array, "width channels"],
    tails: Tails | None,
    *,
    heads: Heads,
    dtype: str,
    exact: bool,
    static_bounds: bool = False,
) -> tuple[Array, ...]:
    """`static_bounds` leaves out the loop that has no reverse derivative."""
    x, history = x[:, : heads.channels], jnp.asarray(past.history)
    tokens, reach = history.shape
    follows = history == jnp.maximum(jnp.arange(tokens)[:, None] + jnp.arange(-reach, 0), NO_LINE)
    if tails is not None:
        # They are written before the rest is read, so that no older version of the pool has to stay alive.
        targets = jnp.where(tails.targets == NO_LINE, len(past.stored), past.first_stored[0] + tails.targets)
        lines = _earlier_lines(x, past._replace(history=tails.sources))
        past = past._replace(stored=jnp.asarray(past.stored).at[targets].set(lines, mode="drop", unique_indices=True))

    def weigh(lines: Sequence[Array]) -> Array:
        return jax.nn.silu(sum(line.astype(jnp.float32) * tap for line, tap in zip(lines, taps, strict=True)))

    def gathered(history: Array, own: Array) -> Array:
        return weigh([*(_earlier_lines(x, past._replace(history=column)) for column in history.T), own])

    def shifts() -> list[Array]:
        return [jnp.pad(x, ((back, 0), (0, 0)))[:tokens] for back in range(reach, -1, -1)]

    def shifted() -> Array:
        """A CPU gathers slowly. Most tokens follow their predecessors in the pack, so only the others are gathered."""
        odd = ~follows.all(1)
        (places,) = jnp.nonzero(odd, size=tokens + MEND_TILE, fill_value=0)

        def mend(step: Array, result: Array) -> Array:
            at = lax.dynamic_slice_in_dim(places, step * MEND_TILE, MEND_TILE)
            return result.at[at].set(gathered(history[at], x[at]))

        return lax.fori_loop(0, -(-odd.sum() // MEND_TILE), mend, weigh(shifts()))

    def to_derive() -> Array:
        """The derivative of a gather is a slow scatter, so it is left only the lines that no shift brings."""
        odd = _earlier_lines(x, past._replace(history=jnp.where(follows, NO_LINE, history)))
        *earlier, own = shifts()
        return weigh([*(jnp.where(follows[:, tap, None], line, odd[:, tap]) for tap, line in enumerate(earlier)), own])

    def into_heads(mixed: Float[Array, "lines channels"]) -> tuple[Array, Array, Array]:
        query, key, value = jnp.split(mixed, [heads.key_width, 2 * heads.key_width], axis=1)
        query, key = (_unit(part.reshape(len(mixed), heads.key_heads, -1)) for part in (query, key))
        value = value.reshape(len(mixed), heads.value_heads, -1)
        return (query * heads.key_size**-0.5).astype(dtype), key.astype(dtype), value.astype(dtype)

    if exact:
        mixed = map_tokens(gathered, history, x, exact=True)
    elif static_bounds:
        mixed = to_derive()
    else:
        mixed = lax.platform_dependent(cpu=shifted, default=lambda: gathered(history, x))
    return *map_tokens(into_heads, mixed, exact=exact), jnp.asarray(past.stored)


def _earlier_lines(x: Float[Array, "tokens columns"], past: Past) -> Float[Array, "*batch channels"]:
    """Look up the line that each entry of `past.history` names, in float32. The history may have any shape."""
    history, channels = past.history[..., None], past.stored.shape[1]
    places = jnp.where(past.history >= 0, past.history, len(x))
    lines = jnp.take(x[:, :channels], places, axis=0, fill_value=0).astype(jnp.float32)
    if not len(past.stored):
        return lines
    stored = jnp.take(past.stored, past.first_stored[0] + NO_LINE - 1 - past.history, axis=0, mode="clip")
    return jnp.where(history < NO_LINE, stored, lines)


def _unit(x: Float[Array, "tokens heads size"]) -> Float[Array, "tokens heads size"]:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + UNIT_EPS)
