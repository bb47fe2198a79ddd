"""The `omnijax` command."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App

from omnijax.errors import OmnijaxError
from omnijax.heap import use_one_heap
from serving.commands.bench import bench
from serving.commands.calibrate import calibrate
from serving.commands.convert import convert
from serving.commands.decide import decide
from serving.commands.doctor import doctor
from serving.commands.evaluate import evaluate
from serving.commands.score import score
from serving.commands.serve import serve
from serving.commands.train import train

app = App(
    name="omnijax",
    help="Typed questions in, probabilities out: a JAX engine for System One decision models.",
    help_format="plaintext",
    version=lambda: version("omnijax"),
)
app.command(serve)
app.command(decide)
app.command(score)
app.command(evaluate, name="eval")
app.command(calibrate)
app.command(convert)
app.command(train)
app.command(doctor)
app.command(bench)


def main(arguments: Sequence[str] | None = None) -> None:
    use_one_heap()
    try:
        app(arguments)
    except OmnijaxError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
