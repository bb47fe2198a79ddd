"""The entry point for the gated delta rule."""

from jaxtyping import Array, Float

from pallas_kernels.choice import Kernels, run_chosen
from pallas_kernels.delta_rule import xla
from pallas_kernels.tables import ChunkTable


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
    return run_chosen(kernels, xla.delta_rule, query, key, value, log_decay, beta, table, states)
