"""The start-up check's child process runs each kernel beside the XLA version, on a small tree.

It writes a line of JSON before and after each case, so that the parent can tell which were under way at a crash.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from pallas_kernels import Kernels, gated_delta_rule, masked_attention
from pallas_kernels.attention.gpu import attention
from pallas_kernels.check.cases import Case
from pallas_kernels.check.samples import (
    Tree,
    attention_operands,
    conv_operands,
    delta_operands,
    expert_operands,
    key_ranges,
    product_operands,
    rotary_operands,
)
from pallas_kernels.delta_rule.gpu import delta_rule
from pallas_kernels.experts.api import routed_mlp
from pallas_kernels.matrix_product import gpu as product
from pallas_kernels.matrix_product.api import matrix_products, runs_mosaic
from pallas_kernels.matrix_product.eight_bits import scaled_weight
from pallas_kernels.matrix_product.operands import Scaled, Transposed, outputs_of, plain
from pallas_kernels.matrix_product.tiles import MosaicProductTiles, all_triton_tiles
from pallas_kernels.rms_norm.api import rms_norm, rms_norm_and_round
from pallas_kernels.rotary_heads import operands as rotary
from pallas_kernels.rotary_heads.api import rotary_heads
from pallas_kernels.short_conv.api import short_conv
from pallas_kernels.short_conv.operands import Heads
from pallas_kernels.tiles import on_mosaic, target_generation
from pallas_kernels.tuned import choices_for

# This tree has whole and ragged tiles of both origins, a bidirectional span, branches, and NaN padding.
TREE = Tree(state=150, branches=(1, 3, 65, 17), stored=130, padding=20, bidirectional=True)
FLOAT32_TOLERANCE = 1e-4
NARROW_TOLERANCE = 0.016
COARSER_TOLERANCES = {"delta rule": 0.03, "8-bit product": 0.03}
MOSAIC_PRODUCT_TILES = MosaicProductTiles(3, 144), MosaicProductTiles(2, 256), MosaicProductTiles(1, 48)
"""These differ from each other in every way, the size of their steps included."""
EXPERT_TOKENS = (20, 40, 150)
"""Each of these counts gives the experts' tiles another size."""
# Timing the XLA version's products would take far longer than the rest of the check.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Trial(NamedTuple):
    operation: Callable[..., Any]
    operands: tuple[Any, ...]
    tolerance: float


def trial_of(case: Case) -> Trial:
    fine = case.dtype == "float32" and case.operation != "8-bit product"
    tolerance = FLOAT32_TOLERANCE if fine else COARSER_TOLERANCES.get(case.operation, NARROW_TOLERANCE)
    if case.operation == "attention":
        operands = attention_operands(TREE, (4, 2), case.sizes[0], case.dtype)
        attend = with_its_tiles(case)
        return Trial(partial(_with_and_without_pages, attend) if case.tiles else attend, operands, tolerance)
    if case.operation == "convolution":
        heads = Heads(2, case.sizes[0], 4, case.sizes[1])
        return Trial(
            partial(short_conv, heads=heads, dtype=case.dtype), conv_operands(TREE, heads, "float32"), tolerance
        )
    if case.operation == "rotary":
        layout = rotary.Heads(4, 2, case.sizes[0], 2 * case.sizes[0])
        return Trial(
            partial(_rotary, heads=layout), rotary_operands(TREE.real, layout, case.sizes[1], case.dtype), tolerance
        )
    if case.operation == "norm":
        x, gain = product_operands(TREE.real, case.sizes[0], 1, "float32")
        return Trial(partial(rms_norm, eps=1e-6, dtype=case.dtype), (x, gain[:, 0] + 0.3), tolerance)
    if case.operation in ("product", "8-bit product"):
        x, weight = product_operands(320, 768, 1184, case.dtype)
        if case.operation == "8-bit product":
            return Trial(_with_every_tile, (x, scaled_weight(jnp.asarray(weight))), tolerance)
        operation = _with_every_tile if case.exact else _added_and_gated
        return Trial(operation, (x, Transposed(jnp.asarray(weight.T))), tolerance)
    if case.operation == "experts":
        return Trial(
            _experts_at_each_size,
            expert_operands(max(EXPERT_TOKENS), case.sizes[0], case.sizes[1], case.dtype),
            tolerance,
        )
    *tokens, table, states = delta_operands(TREE, (2, 4), case.sizes[0], case.dtype, 64, value_size=case.sizes[1])
    table = table if case.exact else replace(table, subtree_end=key_ranges(TREE).last)
    operation = _delta_slopes if case.operation == "delta slopes" else with_its_tiles(case)
    return Trial(operation, (*tokens, table, states), tolerance)


def with_its_tiles(case: Case) -> Callable[..., Any]:
    """Give attention or the delta rule as a function like its entry point."""
    attends = case.operation == "attention"
    entry_point = partial(masked_attention, exact=case.exact) if attends else gated_delta_rule

    def operation(*operands: Any, kernels: Kernels) -> Any:
        if kernels == "xla" or case.tiles is None:
            return entry_point(*operands, kernels=kernels)
        return (attention if attends else delta_rule)(*operands, tiles=case.tiles, interpret=kernels == "interpret")

    return operation


def with_tuned(cases: Sequence[Case]) -> list[Case]:
    """Add a case for all the tiles that tuning has chosen, since a small tree would reach only the first of them."""
    tunable = [case for case in cases if not case.exact]
    tuned = [case._replace(tiles=choice.tiles) for case in tunable for choice in choices_for(*case[:3])]
    return list(dict.fromkeys([*cases, *tuned]))


def _with_and_without_pages(attend: Callable[..., Any], *operands: Any, kernels: Kernels) -> list[Any]:
    return [attend(*operands[:4], pages, kernels=kernels) for pages in (operands[4], None)]


def _delta_slopes(*operands: Any, kernels: Kernels) -> list[Any]:
    """Each slope is scaled to a largest value of 1."""
    *tokens, table, states = operands
    results, pull_back = jax.vjp(
        lambda tokens, states: gated_delta_rule(*tokens, table, states, kernels=kernels), tokens, states
    )
    slopes = pull_back(
        tuple(jnp.sin(jnp.arange(one.size, dtype=one.dtype) % 1000).reshape(one.shape) for one in results)
    )
    return [slope / jnp.abs(slope).max() for slope in jax.tree.leaves(slopes)]


def _rotary(projected: list[Any], *operands: Any, heads: rotary.Heads, kernels: Kernels) -> Any:
    return rotary_heads(projected, *operands, heads=heads, dtype=projected[0].dtype.name, eps=1e-6, kernels=kernels)


def _added_and_gated(x: Any, weight: Any, *, kernels: Kernels) -> list[Any]:
    onto = jnp.ones((len(x), outputs_of(weight)), jnp.float32)
    added = matrix_products(x, [weight], onto, kernels=kernels)
    return added + matrix_products(x, [weight], dtype=x.dtype, gated=True, kernels=kernels)


def _with_every_tile(x: Any, weight: Any, *, kernels: Kernels) -> list[Any]:
    """The last result counts the values in which two tiles differ, since exact mode needs them to agree bit for bit.

    The back ends must agree too, but for the gate, which always runs on the same one.
    """
    chosen = _added_and_gated(x, weight, kernels=kernels)
    if isinstance(weight, Scaled):
        operands = x.astype(jnp.float32), jnp.zeros(x.shape[1], jnp.float32)
        norm = partial(rms_norm_and_round, *operands, eps=1e-6, offset=1.0, dtype=x.dtype, kernels=kernels)
        (wide, narrow), (_, alone) = norm(), norm(keeps_wide=False)
        assert wide is not None
        chosen += [wide, *(matrix_products(wide, [weight], None, one, kernels=kernels) for one in (narrow, alone))]
    if kernels == "xla":
        return [*chosen, *(matrix_products(x, [weight], gated=gated, kernels=kernels) for gated in (False, True)), 0]

    def multiply(tiles: Any, weight: Any = weight) -> list[Any]:
        run = partial(product.matrix_products, dtype=jnp.float32, interpret=kernels == "interpret", tiles=tiles)
        return [run(x, [weight], None, gated=gated)[0] for gated in (False, True)]

    element_bytes = 1 if isinstance(weight, Scaled) else x.dtype.itemsize
    every = all_triton_tiles(target_generation(), element_bytes)
    first, *others = map(multiply, every)
    others += [multiply(every[0], plain(weight))] if isinstance(weight, Transposed) else []
    pairs = [pair for own in others for pair in zip(own, first, strict=True)]
    if element_bytes <= 2 and runs_mosaic(kernels):
        one, *rest = map(multiply, MOSAIC_PRODUCT_TILES)
        pairs += [(one[0], first[0]), *(pair for own in rest for pair in zip(own, one, strict=True))]
    return [*chosen, *first, sum(jnp.sum(one != other) for one, other in pairs)]


def _experts_at_each_size(x: Any, chosen: Any, shares: Any, *matrices: Any, kernels: Kernels) -> list[Any]:
    return [
        routed_mlp(x[:count], chosen[:count], shares[:count], *matrices, kernels=kernels) for count in EXPERT_TOKENS
    ]


def largest_difference(actual: Any, expected: Any) -> float:
    """The result is NaN if either holds one."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.abs(np.asarray(a, np.float32) - np.asarray(b, np.float32)).max() for a, b in pairs]))


def run(trial: Trial, kernels: Kernels) -> dict[str, Any]:
    wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.itemsize == 2 else x, trial.operands)
    try:
        actual = jax.jit(partial(trial.operation, kernels=kernels), compiler_options=UNTUNED)(*trial.operands)
        error = largest_difference(
            actual, jax.jit(partial(trial.operation, kernels="xla"), compiler_options=UNTUNED)(*wide)
        )
    except Exception as failure:  # Whatever the compiler or the driver raises is the finding.
        return {"problem": f"{type(failure).__name__}: {failure}"}
    problem = f"it differs from the XLA version by {error:.2g}, where {trial.tolerance:g} is allowed"
    return {"error": error, "problem": None if error <= trial.tolerance else problem}


def main(kernels: Kernels, cases: Sequence[Case]) -> None:
    if kernels != "interpret" and jax.default_backend() != "gpu":
        sys.exit("jax did not start its CUDA back end")

    def report(case: Case, **finding: Any) -> None:
        # One write a line keeps the threads' lines apart.
        sys.stdout.write(json.dumps({"case": case.name, **finding}) + "\n")
        sys.stdout.flush()

    def attempt(case: Case) -> None:
        report(case)
        report(case, **run(trial_of(case), kernels))

    every = [case for case in with_tuned(cases) if not (kernels == "triton" and case.tiles and on_mosaic(case.tiles))]
    # The interpreter of Mosaic, which only tuned tiles can choose, runs one kernel at a time.
    with ThreadPoolExecutor(1 if kernels == "interpret" and len(every) > len(cases) else os.cpu_count()) as threads:
        list(threads.map(attempt, every))


if __name__ == "__main__":
    main(cast(Kernels, sys.argv[1]), msgspec.json.decode(sys.argv[2], type=list[Case]))
