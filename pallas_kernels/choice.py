"""Choose which implementation of an operation runs, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
from jax import lax

Kernels = Literal["auto", "pallas", "triton", "xla", "interpret"]
Operation = Callable[..., Any]


def run_chosen(
    kernels: Kernels, xla: Operation, kernel: Operation, operands: tuple[Any, ...], *, beyond_kernel: str | None
) -> Any:
    """Apply one implementation to `operands`. The derivative is always that of `xla` with static loop bounds.

    `beyond_kernel` says why the kernel cannot take these operands, if it cannot.
    """
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels is {kernels!r}; choose one of {', '.join(get_args(Kernels))}")
    if beyond_kernel and kernels not in ("auto", "xla"):
        raise ValueError(f"{beyond_kernel}; choose the kernels 'auto' or 'xla'")

    def forward(*operands: Any) -> Any:
        if kernels not in ("auto", "xla"):
            return kernel(*operands, interpret=kernels == "interpret")
        if kernels == "xla" or beyond_kernel or not _has_triton():
            return xla(*operands)
        return lax.platform_dependent(*operands, cuda=partial(kernel, interpret=False), default=xla)

    def backward(operands: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        return jax.vjp(partial(xla, static_bounds=True), *operands)[1](cotangent)

    operation = jax.custom_vjp(forward)
    operation.defvjp(lambda *operands: (operation(*operands), operands), backward)
    return operation(*operands)


def _has_triton() -> bool:
    """jax has deprecated the back end, so a later release may come without it."""
    try:
        import pallas_kernels.triton_ops  # noqa: F401
    except ImportError:
        return False
    return True


def expect_shape(expected: tuple[int, ...], /, **arrays: Any) -> None:
    """A kernel trusts its shapes, and on a GPU would read past an array that is too small."""
    for name, array in arrays.items():
        if array.shape != expected:
            raise ValueError(f"{name} has the shape {array.shape}; the other operands need {expected}")
