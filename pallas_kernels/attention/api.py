"""This is the entry point for masked attention."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention import derivative, gpu, xla
from pallas_kernels.choice import Kernels, expect_shape, pull_back, run_chosen
from pallas_kernels.tables import PAGE_SIZE, KeyRanges, Pages
from pallas_kernels.tiles import LARGEST_HEAD


def masked_attention(
    query: Float[Array, "tokens heads size"],
    key: Float[Array, "tokens kv_heads size"],
    value: Float[Array, "tokens kv_heads size"],
    ranges: KeyRanges,
    pages: Pages | None = None,
    *,
    exact: bool = False,
    kernels: Kernels = "auto",
) -> Float[Array, "tokens heads size"]:
    """Attend over `pages` and the pack's own keys, with scores scaled by `size ** -0.5`, in the dtype of `query`.

    Padding (a token whose own range is empty) gives zeros, as does a query that sees no key. With `exact`, a query's
    result depends only on the keys that it sees and on their places within blocks of 64, bit for bit.
    """
    _check_shapes(query, key, value, ranges, pages)
    size = query.shape[2]
    return run_chosen(
        kernels,
        partial(_on_xla, exact=exact),
        partial(gpu.attention, exact=exact, mosaic=kernels != "triton"),
        (query, key, value, ranges, pages),
        beyond_kernel=f"the head size is {size}, and the kernel takes {LARGEST_HEAD}" if size > LARGEST_HEAD else None,
        kernel_slopes=partial(pull_back, _to_derive),
    )


def _check_shapes(query: Array, key: Array, value: Array, ranges: KeyRanges, pages: Pages | None) -> None:
    (tokens, heads, size), kv_heads = query.shape, key.shape[1]
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot share {kv_heads} key heads evenly")
    expect_shape((tokens, kv_heads, size), key=key, value=value)
    expect_shape((tokens,), **ranges._asdict())
    if pages is not None:
        expect_shape((len(pages.keys), PAGE_SIZE, kv_heads, size), stored_keys=pages.keys, stored_values=pages.values)
        expect_shape((len(pages.table.page),), **pages.table._asdict())


def _on_xla(query: Array, key: Array, value: Array, ranges: KeyRanges, pages: Pages | None, **options: bool) -> Array:
    return _without_padding(partial(xla.attention, pages=pages, **options), query, key, value, ranges)


def _to_derive(query: Array, key: Array, value: Array, ranges: KeyRanges, pages: Pages | None, **_: bool) -> Array:
    if pages is None and 0 < len(query) ** 2 * query.shape[1] <= derivative.MOST_SCORES:
        return _without_padding(derivative.attention, query, key, value, ranges)
    return _on_xla(query, key, value, ranges, pages, static_bounds=True)


def _without_padding(attend: Callable[..., Array], query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
    # A padding query may hold NaN, which the backward pass would carry into every key of its block.
    real = (ranges.first < ranges.last)[:, None, None]
    return jnp.where(real, attend(jnp.where(real, query, 0), key, value, ranges), 0)
