"""Which implementation of an operation runs, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax

Kernels = Literal["auto", "pallas", "xla", "interpret"]


def run_chosen(kernels: Kernels, xla: Callable[..., Any], *operands: Any) -> Any:
    """Apply one implementation to `operands`. The derivative is always that of `xla` with static loop bounds."""
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels is {kernels!r}; choose one of {', '.join(get_args(Kernels))}")

    def backward(operands: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        return jax.vjp(partial(xla, static_bounds=True), *operands)[1](cotangent)

    operation = jax.custom_vjp(lambda *operands: xla(*operands))
    operation.defvjp(lambda *operands: (operation(*operands), operands), backward)
    return operation(*operands)
