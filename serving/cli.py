"""The `omnijax` command."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App

from omnijax.errors import OmnijaxError
from serving.commands.decide import decide
from serving.commands.serve import serve

app = App(
    name="omnijax",
    help="Typed questions in, probabilities out: a JAX engine for System One decision models.",
    help_format="plaintext",
    version=lambda: version("omnijax"),
)
app.command(serve)
app.command(decide)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments)
    except OmnijaxError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
