"""Time a LoRA's training step, with random weights, against a forward pass of its pack through the same adapter.

python -m benchmarks.training
python -m benchmarks.training --shape tiny --state 40     tries the command out
"""

import jax
import numpy as np

from benchmarks.measuring import Log, alternate, medians, parser, positive, timed
from omnijax.research.training.examples import Example
from omnijax.research.training.objective import Objective
from omnijax.research.training.trainable import Trainable
from omnijax.settings import Settings
from omnijax.synthetic.models import RANDOM_SHAPES
from serving.bench.contenders import open_runner
from serving.bench.requests import request

TARGET = 4


def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, rounds=5)
    flags.add_argument("--shape", choices=list(RANDOM_SHAPES), default="4b")
    flags.add_argument("--state", type=positive, default=780, help="words in each of a step's two states")
    chosen = flags.parse_args(arguments)
    log, rng = Log(chosen.output, "training", chosen.shape), np.random.default_rng(0)
    runner = open_runner(Settings(), chosen.shape)
    trainable = Trainable(runner.loaded)
    objective, vector = Objective(runner, trainable), jax.device_put(trainable.initial)
    bodies = [request(rng, state=chosen.state, questions=3) for _ in range(2)]
    examples = [
        Example.of(runner, body, {name: next(iter(one["criteria"])) for name, one in body["questions"].items()})
        for body in bodies
    ]
    contenders = {
        "step": lambda _: timed(lambda: jax.block_until_ready(objective.loss_and_gradient(vector, examples))),
        "forward": lambda _: timed(objective.loss, vector, examples),
    }
    for compile_first in contenders.values():
        compile_first(0)
    tokens = objective.computed_tokens // len(contenders)

    seconds = alternate(contenders, chosen.rounds)
    step, forward = (1000 * medians(seconds)[name] for name in contenders)
    summary = (
        f"{step:.1f} ms for {tokens:,} tokens, "
        f"{step / forward:.2f} × the {forward:.1f} ms of a forward pass (target {TARGET})"
    )
    log("step", summary, met=step <= TARGET * forward, ratio=step / forward, seconds=seconds)


if __name__ == "__main__":
    main()
