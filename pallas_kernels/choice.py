"""Choose which implementation of an operation runs, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
from jax import lax

Kernels = Literal["auto", "pallas", "triton", "xla", "interpret"]
Operation = Callable[..., Any]


def run_chosen(
    kernels: Kernels,
    xla: Operation,
    kernel: Operation,
    operands: tuple[Any, ...],
    *,
    beyond_kernel: str | None,
    kernel_slopes: Operation | None = None,
) -> Any:
    """Apply one implementation to `operands`. `beyond_kernel` says why the kernel cannot take them, if it cannot.

    The derivative is that of `xla` with static loop bounds. A GPU is slow at such loops, so where the kernel runs,
    `kernel_slopes` may give it instead, from the operands and the cotangent.
    """
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels is {kernels!r}; choose one of {', '.join(get_args(Kernels))}")
    if beyond_kernel and kernels not in ("auto", "xla"):
        raise ValueError(f"{beyond_kernel}; choose the kernels 'auto' or 'xla'")

    def either(plain: Operation, on_gpu: Operation, *operands: Any) -> Any:
        if kernels not in ("auto", "xla"):
            return on_gpu(*operands, interpret=kernels == "interpret")
        if kernels == "xla" or beyond_kernel or not _has_triton():
            return plain(*operands)
        return lax.platform_dependent(*operands, cuda=partial(on_gpu, interpret=False), default=plain)

    def backward(operands: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        plain = partial(pull_back, xla, static_bounds=True)
        if not kernel_slopes:
            return plain(operands, cotangent)
        return either(plain, kernel_slopes, operands, cotangent)

    operation = jax.custom_vjp(lambda *operands: either(xla, kernel, *operands))
    operation.defvjp(lambda *operands: (operation(*operands), operands), backward)
    return operation(*operands)


def pull_back(function: Operation, operands: tuple[Any, ...], cotangent: Any, **options: bool) -> tuple[Any, ...]:
    """Give the slope in each operand. A table of integers has None."""
    slopes = jax.vjp(partial(function, **options), *operands)[1](cotangent)
    slopes = jax.tree.map(lambda slope: None if slope.dtype == jax.dtypes.float0 else slope, slopes)
    return tuple(slope if jax.tree.leaves(slope) else None for slope in slopes)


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
