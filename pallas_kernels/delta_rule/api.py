"""This is the entry point for the gated delta rule."""

from functools import partial
from typing import Any

from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, expect_shape, run_chosen
from pallas_kernels.delta_rule import gpu, xla
from pallas_kernels.tables import ChunkTable
from pallas_kernels.tiles import LARGEST_CHUNK, LARGEST_DELTA_KEY


def gated_delta_rule(
    query: Float[Array, "tokens key_heads key_size"],
    key: Float[Array, "tokens key_heads key_size"],
    value: Float[Array, "tokens value_heads value_size"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    table: ChunkTable,
    states: Float[Array, "slots value_heads key_size value_size"],
    *,
    kernels: Kernels = "auto",
) -> tuple[Float[Array, "tokens value_heads value_size"], Float[Array, "slots value_heads key_size value_size"]]:
    """Per token: `S ← exp(log_decay) S`; `S ← S + key ⊗ beta (value - Sᵀ key)`; the output is `Sᵀ query`.

    `query` and `key` come normalised and scaled. `log_decay`, `beta`, `states` and the output are float32; tokens
    outside every chunk give zeros. Only the table's target slots change, in place if the caller donates `states`.
    """
    (tokens, key_heads, key_size), (_, value_heads, value_size) = query.shape, value.shape
    if value_heads % key_heads:
        raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads evenly")
    expect_shape(query.shape, key=key)
    expect_shape((tokens, value_heads, value_size), value=value)
    expect_shape((tokens, value_heads), log_decay=log_decay, beta=beta)
    expect_shape((len(states), value_heads, key_size, value_size), states=states)
    beyond_kernel = None
    if key_size > LARGEST_DELTA_KEY:
        beyond_kernel = f"the key size is {key_size}, and the kernel takes {LARGEST_DELTA_KEY}"
    elif table.chunk_size > LARGEST_CHUNK:
        beyond_kernel = f"the chunk size is {table.chunk_size}, and the kernel takes {LARGEST_CHUNK}"
    operands = (query, key, value, log_decay, beta, table, states)
    kernel = partial(gpu.delta_rule, mosaic=kernels != "triton")
    return run_chosen(kernels, xla.delta_rule, kernel, operands, beyond_kernel=beyond_kernel, kernel_slopes=_slopes)


def _slopes(operands: tuple[Any, ...], cotangents: tuple[Array, Array], *, interpret: bool) -> tuple[Any, ...]:
    from pallas_kernels.delta_rule.derivative import slopes  # The XLA version must work without Pallas.

    return slopes(operands, cotangents, interpret=interpret)
