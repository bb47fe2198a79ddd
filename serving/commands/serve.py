"""`omnijax serve`."""

from typing import Annotated

from cyclopts import Group, Parameter, validators

from omnijax.errors import OmnijaxError
from serving.commands.flags import DEFAULT_FLAGS, ModelFlags
from serving.options import ServerOptions

SERVER = Parameter(group=Group("Server", sort_key=0))
POSITIVE = Parameter(validator=validators.Number(gt=0))


def serve(
    *,
    host: Annotated[str, SERVER] = "127.0.0.1",
    port: Annotated[int, SERVER, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    api_key: Annotated[list[str] | None, SERVER, Parameter(env_var="OMNIJAX_API_KEY", negative="")] = None,
    max_queue: Annotated[int, SERVER, POSITIVE] = ServerOptions.max_queue,
    deadline: Annotated[
        float, SERVER, Parameter(validator=validators.Number(gt=0, lte=10**9))
    ] = ServerOptions.deadline,
    warm_tokens: Annotated[int | None, SERVER, POSITIVE] = None,
    flags: ModelFlags = DEFAULT_FLAGS,
) -> None:
    """Answer POST /v1/systemone over HTTP, with a playground at /.

    Parameters
    ----------
    host
        The address to listen on. 0.0.0.0 opens the server to the network.
    port
        0 takes a free port, and logs it.
    api_key
        A bearer key that callers must send. Repeat the flag for several, or put spaces between them in the variable.
    max_queue
        Requests that may be waiting or running at once. Further ones get 429.
    deadline
        Seconds that a request may take before it is dropped with 504.
    warm_tokens
        Compile packs of up to this many tokens before /ready. Longer ones compile on first use.
    """
    from serving.app import create_app
    from serving.logs import log_to_stderr
    from serving.server import run_server

    try:
        options = ServerOptions(tuple(api_key or ()), max_queue, deadline, warm_tokens)
    except ValueError as error:
        raise OmnijaxError(str(error)) from None
    log_to_stderr()
    run_server(create_app(flags.settings(), options), host, port)
