from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter, validators

from omnijax.runtime.allocator import may_use_a_gpu
from serving.cli.flags import DEFAULT_FLAGS, ModelFlags
from serving.cli.server_flags import DEFAULT_SERVER_FLAGS, SERVER, ServerFlags
from serving.http.child import Child


def serve(
    *,
    host: Annotated[str, SERVER] = "127.0.0.1",
    port: Annotated[int, SERVER, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    spin: Annotated[bool, SERVER] = True,
    server: Annotated[ServerFlags, SERVER] = DEFAULT_SERVER_FLAGS,
    flags: ModelFlags = DEFAULT_FLAGS,
) -> None:
    """Answer POST /v1/systemone over HTTP, with a playground at /.

    Parameters
    ----------
    host
        The address to listen on. 0.0.0.0 opens the server to the network.
    port
        0 takes a free port, and logs it.
    spin
        On a GPU, answer a lone request sooner, by keeping two cores busy for 50 ms from its arrival.
    """
    settings = flags.settings()
    options = replace(server.options(settings), engine_process=may_use_a_gpu(), spin=spin)
    # The engine's process imports jax while this one imports Litestar.
    child = Child() if options.engine_process else None

    from serving.http.app import create_app
    from serving.http.logs import log_to_stderr
    from serving.http.server import run_server

    log_to_stderr()
    run_server(create_app(settings, options, child=child), host, port)
