"""Time one row through a mixture of experts, with random weights, against its active parameters' bare products.

python -m benchmarks.experts                 Qwen3.5-35B-A3B's shape, whose weights take 70 GB in bfloat16
python -m benchmarks.experts --layers 8      the same with fewer layers, for a smaller GPU
python -m benchmarks.experts --shape tiny    tries the command out
"""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.measuring import Log, alternate, medians, parser, positive, random_tokens, row_of, time_cold, timed
from omnijax.engine.execution.compiling import COMPILER_OPTIONS
from omnijax.model.config import ExpertsConfig
from omnijax.model.decoder import Decoder
from omnijax.model.layers import Linear
from omnijax.settings import Settings
from omnijax.synthetic.models import RANDOM_SHAPES, TINY, abstract_backbone
from serving.bench.contenders import open_runner

TARGET = 3
SHAPES = {name: shape for name, shape in RANDOM_SHAPES.items() if shape[0].experts} | {
    "tiny": (replace(TINY[0], experts=ExpertsConfig(count=8, chosen=2, width=32)), TINY[1])
}
Shapes = tuple[tuple[int, int], ...]


def active_matrices(decoder: Decoder) -> list[Shapes]:
    """Give each layer's matrices as one token meets them, joined wherever their inputs are equally wide."""
    width, experts = decoder.config.width, decoder.config.experts
    assert experts
    inner, layers = experts.chosen * experts.width, []
    for layer in decoder.layers:
        outputs: Counter[int] = Counter()
        linears = [child.weight.shape for _, child in nnx.iter_modules(layer) if isinstance(child, Linear)]
        for inputs, own in (*linears, (width, 2 * inner), (inner, width)):
            outputs[inputs] += own
        layers.append(tuple(outputs.items()))
    return layers


class BareProducts:
    """These are dense products in the model's dtype and nothing else: no routing, sorting or mixing of tokens."""

    def __init__(self, layers: list[Shapes], tokens: int, dtype: str) -> None:
        def draw(*shape: int) -> jax.Array:
            return jax.random.normal(jax.random.key(0), shape, dtype)

        # XLA would copy a matrix to pad its outputs to a multiple of 8, and that is no part of a bare product.
        kinds = {
            own: [(draw(tokens, rows), draw(rows, columns + -columns % 8)) for rows, columns in own]
            for own in set(layers)
        }
        self._operands = [kinds[shapes] for shapes in layers]
        precision = "highest" if dtype == "float32" else None
        # With these options a GPU uses cuBLAS, which is twice as fast here as the products that XLA would generate.
        self._multiply = jax.jit(
            lambda pairs: [jnp.dot(*pair, precision=precision) for pair in pairs], compiler_options=COMPILER_OPTIONS
        )
        self.parameters = sum(inputs * outputs for shapes in layers for inputs, outputs in shapes)

    def run(self) -> None:
        """The host goes one layer ahead, so the device never waits, and holds only two layers' results."""
        previous = None
        for pairs in self._operands:
            latest = self._multiply(pairs)
            jax.block_until_ready(previous)
            previous = latest
        jax.block_until_ready(previous)


def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, rounds=9)
    flags.add_argument("--shape", choices=list(SHAPES), default="35b-a3b")
    flags.add_argument("--layers", type=positive, help="keep only this many, a multiple of 4")
    flags.add_argument("--tokens", type=positive, default=2048)
    flags.add_argument("--kernels", choices=["auto", "xla"], default="auto")
    chosen = flags.parse_args(arguments)
    if chosen.layers and chosen.layers % 4:
        flags.error("--layers must be a multiple of 4, to keep the model's share of attention layers")

    config, vision = SHAPES[chosen.shape]
    config = replace(config, layer_types=config.layer_types[: chosen.layers])
    name = f"{chosen.shape}, {len(config.layer_types)} layers"
    RANDOM_SHAPES[name] = config, vision
    log = Log(chosen.output, "experts", name)
    runner = open_runner(Settings(kernels=chosen.kernels), name)
    bare = BareProducts(active_matrices(abstract_backbone(name, np.float32)[0]), chosen.tokens, runner.numerics.dtype)
    rows = [row_of(random_tokens(np.random.default_rng(0), chosen.tokens))]
    contenders = {"omnijax": lambda _: time_cold(runner.engine, rows), "bare": lambda _: timed(bare.run)}
    for compile_first in contenders.values():
        compile_first(0)

    seconds = alternate(contenders, chosen.rounds)
    ours, limit = (1000 * medians(seconds)[contender] for contender in contenders)
    summary = (
        f"{ours:.1f} ms in {runner.numerics.dtype}, {ours / limit:.2f} × the {limit:.1f} ms that the products of "
        f"{bare.parameters:,} active parameters take (target {TARGET} on a GPU)"
    )
    log(f"row-{chosen.tokens}", summary, met=ours <= TARGET * limit, ratio=ours / limit, seconds=seconds)


if __name__ == "__main__":
    main()
