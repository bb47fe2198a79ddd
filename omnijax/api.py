"""Load a model and ask it questions from Python."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec

from omnijax.errors import OmnijaxError
from omnijax.protocol.answers import Response
from omnijax.protocol.request import Json
from omnijax.runner import Runner
from omnijax.saving import save_model
from omnijax.settings import Settings

P = ParamSpec("P")


class Model:
    """`load` returns a decision model as this. Threads may share it, and their requests share packs."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._driver = ThreadPoolExecutor(1, "omnijax-async")

    def __repr__(self) -> str:
        return f"<omnijax.Model {self.name}>"

    @property
    def name(self) -> str:
        return self._runner.name

    def decide(self, state: Json, questions: Mapping[str, Json], *, images: Sequence[Any] | None = None) -> Response:
        """Answer `questions`, written as in the HTTP body. An image is a PIL image, bytes, a `Path` or a data URL."""
        (response,) = self.decide_many([{"state": state, "questions": questions, "images": images}])
        return response

    async def decide_async(
        self, state: Json, questions: Mapping[str, Json], *, images: Sequence[Any] | None = None
    ) -> Response:
        """Answer as `decide` does, but leave the event loop free. Cancelling the call drops its work."""
        turns, body = self._runner.turns, {"state": state, "questions": questions, "images": images}
        ticket = await asyncio.to_thread(turns.submit, body)
        self._driver.submit(turns.see_through, ticket)
        return _raise_error(await asyncio.wrap_future(ticket.outcome))

    def decide_many(self, requests: Iterable[Mapping[str, Json]]) -> Iterator[Response]:
        """Answer whole request bodies, packed together and in order. A bad one raises when its turn comes."""
        if isinstance(requests, Mapping | str | bytes):
            raise TypeError("decide_many takes a list or an iterator of requests; for one request, use decide")
        return self._responses(requests)

    def save(self, folder: str | Path) -> None:
        """Write a checkpoint that `load` reads with no other file. `folder` must be new or empty."""
        save_model(replace(self._runner.loaded, calibrations=self._runner.calibrations), folder)

    def _responses(self, requests: Iterable[Mapping[str, Json]]) -> Iterator[Response]:
        with closing(self._runner.stream(requests)) as outcomes:
            yield from map(_raise_error, outcomes)


def _raise_error(outcome: Response | OmnijaxError) -> Response:
    if isinstance(outcome, OmnijaxError):
        raise outcome
    return outcome


def runner_of(model: Model) -> Runner:
    """Give `omnijax.research` a model's runner, to encode requests and read weights. It is not public API."""
    return model._runner


def _with_parameters_of(source: Callable[P, object]) -> Callable[[Callable[..., Model]], Callable[P, Model]]:
    """Show `source`'s parameters as a function's own, to `help` and to type checkers."""

    def decorate(function: Any) -> Callable[P, Model]:
        function.__signature__ = inspect.signature(source).replace(return_annotation=Model)
        return function

    return decorate


@_with_parameters_of(Settings)
def load(*args: Any, **kwargs: Any) -> Model:
    """Load a hub id, a folder, or "starter". The arguments are the model flags of `omnijax serve --help`."""
    return Model(Runner.open(Settings(*args, **kwargs)))
