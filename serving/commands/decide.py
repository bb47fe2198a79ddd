"""`omnijax decide`."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from omnijax.errors import BodyTooLargeError, OmnijaxError
from omnijax.limits import Limits
from serving.commands.flags import DEFAULT_FLAGS, ModelFlags


def decide(
    request: Annotated[str, Parameter(allow_leading_hyphen=True)], /, *, flags: ModelFlags = DEFAULT_FLAGS
) -> None:
    """Answer one request, and print the response as JSON.

    Parameters
    ----------
    request
        A file with the JSON body of a POST /v1/systemone, or - for standard input.
    """
    from omnijax.protocol import decode_json

    body = decode_json(_read(request, flags.limits), flags.limits)  # a typo should not wait for the model

    from omnijax.runner import Runner

    runner = Runner.open(flags.settings())
    decision = runner.prepare(body)
    runner.add(decision)
    while runner.busy:
        runner.step()
    sys.stdout.buffer.write(json.dumps(decision.result(), ensure_ascii=False, indent=2).encode() + b"\n")
    sys.stdout.flush()


def _read(name: str, limits: Limits) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            data = file.read(limits.body_bytes + 1)
    except OSError as error:
        hint = "; to pass JSON itself, use - and standard input" if name.lstrip().startswith("{") else ""
        raise OmnijaxError(f"cannot read {name}: {error.strerror}{hint}") from None
    if len(data) > limits.body_bytes:
        raise BodyTooLargeError(f"the request has more bytes than {limits.describe('body_bytes')}")
    return data
