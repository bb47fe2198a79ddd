"""Each difference between running on a CPU and on a GPU is a value here, so either set runs on any device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    buckets: tuple[int, ...]
    """Causal work is cut to fit packs of these sizes."""
    first_buckets: tuple[int, ...]
    """A server is ready once these are compiled, and pads to them until the rest are. With none, it waits for all."""
    pass_cost: int
    """One more pack costs as much as this many more tokens."""
    chunk_size: int
    packs_in_flight: int
    """With two, the next pack is planned while one runs, but a new request may wait for both."""
    one_program: bool
    """If this is true, a pass is compiled whole. If not, one program runs each block in turn, and compiles sooner."""
    cuts: tuple[float, ...]
    """With `one_program`, a new call begins after these shares of the layers, so that the device starts sooner."""
    joins_weights: bool
    """If this is true, projections of one input become one matrix, and a lone adapter is merged."""
    normaliser_lines: int
    vocabulary_block: int
    """Log-probabilities are normalised for `normaliser_lines` positions and this many tokens at a time."""
    training_buckets: tuple[int, ...]
    """Training and research pad a pack to one of these sizes. Each costs a few compilations."""


CPU = Tuning(
    buckets=(32, 64, 96, 128, 192, 256, 384, 512),
    first_buckets=(),
    pass_cost=24,
    chunk_size=16,
    packs_in_flight=1,
    one_program=False,
    cuts=(),
    joins_weights=False,
    normaliser_lines=32,
    vocabulary_block=2048,
    training_buckets=(64, 128, 192, 256, 320, 384, 448, 512),
)
GPU = Tuning(
    buckets=(*range(64, 512, 64), *range(512, 3072, 128), 3072, 3584, 4096),
    first_buckets=(512, 4096),
    pass_cost=256,
    chunk_size=64,
    packs_in_flight=2,
    one_program=True,
    cuts=(0.125, 0.5),
    joins_weights=True,
    normaliser_lines=128,
    vocabulary_block=2**18,
    training_buckets=(256, 512, 1024, 1536, 2048, 3072, 4096),
)


def tuning_for(platform: str) -> Tuning:
    return CPU if platform == "cpu" else GPU
