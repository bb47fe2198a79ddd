"""One thread owns the models. Each pack takes whatever is waiting, and an idle device waits for nobody."""

import logging
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from omnijax.errors import InferenceError, OmnijaxError
from omnijax.protocol.answers import Response
from serving.http.catalogue import Catalogue
from serving.http.channel import RawRequest
from serving.http.failures import RETRY_SOON, ServerError
from serving.http.fleet import Fleet
from serving.http.options import ServerOptions

if TYPE_CHECKING:
    from omnijax.runner import Decision

logger = logging.getLogger(__name__)

EngineStatus = Literal["loading", "warming", "ready", "stopped", "dead"]
SELF_TEST_TOKENS = 64
GATHER_SECONDS = 0.001
"""While requests gather behind a running pack, the engine looks this often whether that has ended."""


@dataclass(eq=False)
class Submission:
    decision: "Decision | None" = None
    """It is set once the request has been prepared."""
    model: str = ""
    response: Future[Response] = field(default_factory=Future)
    """Cancel it to have the work dropped."""
    submitted: float | None = None
    started: float | None = None

    def stages(self, began: float) -> dict[str, float]:
        """Give the seconds that it has spent in each stage that it reached."""
        now = time.perf_counter()
        if not self.submitted:
            return {"prepare": now - began}
        started = self.started or now
        return {"prepare": self.submitted - began, "queue": started - self.submitted, "model": now - started}

    def settle(self, outcome: Response | BaseException) -> None:
        with suppress(InvalidStateError):  # Its caller has just left.
            if isinstance(outcome, BaseException):
                self.response.set_exception(outcome)
            else:
                self.response.set_result(outcome)


class Dispatcher(ABC):
    """A dispatcher takes requests to the engine, whether that runs on a thread or in another process."""

    def __init__(self) -> None:
        self.status: EngineStatus = "loading"
        self.started: Future[None] = Future()
        """It is done once the model is warm, or with the error that kept it from loading."""
        self.counters: Mapping[str, int] = {}
        """These are the runner's counters, as of its last pack."""
        self.engine_pid = os.getpid()
        self._catalogue: Catalogue | None = None

    def check_ready(self) -> None:
        if self.status != "ready":
            raise self._unavailable()

    @property
    def catalogue(self) -> Catalogue:
        self.check_ready()
        assert self._catalogue
        return self._catalogue

    @property
    @abstractmethod
    def alive(self) -> bool:
        """Say whether a thread of this process may still be inside XLA."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def submit(self, submission: Submission, decision: "Decision") -> None:
        """Any thread may call this."""

    def submit_raw(self, submission: Submission, request: RawRequest, *, alone: bool) -> bool:
        """Take a request unprepared, if that is quicker, and say so. It may still end in a `DeclinedError`."""
        return False

    def stop_spinning(self) -> None:  # noqa: B027
        """Leave the GIL to the threads that are about to prepare a request."""

    def _unavailable(self) -> ServerError:
        if self.status == "dead":
            return ServerError(503, "engine_dead", "the engine has failed, and the server needs a restart")
        message = "the server is shutting down" if self.status == "stopped" else f"the model is still {self.status}"
        return ServerError(503, "not_ready", message, RETRY_SOON)


class Scheduler(Dispatcher):
    WARM = "ready"
    """The log gets this message once the warm-up has ended."""

    def __init__(self, open_fleet: Callable[[], Fleet], options: ServerOptions) -> None:
        super().__init__()
        self._open_fleet, self._options = open_fleet, options
        self._fleet: Fleet | None = None
        self._inbox: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()
        self._inbox_lock = threading.Lock()
        self._running: dict[Decision, Submission] = {}
        self._thread = threading.Thread(target=self._main, name="omnijax-engine", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() or bool(self._fleet and self._fleet.compiling)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Answer everything submitted so far. Loading cannot be interrupted, so that is not waited for."""
        self._inbox.put(None)
        if self.started.done():
            self._thread.join()

    def submit(self, submission: Submission, decision: "Decision") -> None:
        submission.decision, submission.submitted = decision, time.perf_counter()
        with self._inbox_lock:
            self.check_ready()
            self._inbox.put(submission)

    def _main(self) -> None:
        ending: EngineStatus = "dead"
        try:
            self._serve(self._load())
            ending = "stopped"
        except BaseException as error:
            if self.started.done():
                logger.exception("the engine is dead: restart the server")
            else:
                self.status = "dead"
                self.started.set_exception(error)
        finally:
            with self._inbox_lock:
                self.status = ending
            for runner in self._fleet.runners if self._fleet else ():
                runner.stop_compiling()
            for submission in [*self._running.values(), *self._take(0)]:
                if submission is not None:
                    submission.settle(self._unavailable())

    def _load(self) -> Fleet:
        began = time.perf_counter()
        self._fleet = fleet = self._open_fleet()
        self._catalogue = Catalogue([runner.decider for runner in fleet.runners], self._options.aliases)
        self._announce_models(self._catalogue)
        self.status, loaded, names = "warming", time.perf_counter(), ", ".join(fleet.named)
        logger.info("warming up", extra={"fields": {"model": names, "load_seconds": round(loaded - began, 1)}})
        warmed = min(runner.warm_up(self._options.warm_tokens, background=True) for runner in fleet.runners)
        self.counters = fleet.counters()
        self.status = "ready"
        fields = {"model": names, "warmed_tokens": warmed, "warm_seconds": round(time.perf_counter() - loaded, 1)}
        logger.info(self.WARM, extra={"fields": fields})
        self.started.set_result(None)
        return fleet

    def _announce_models(self, catalogue: Catalogue) -> None:
        """Only a scheduler in a process of its own has anyone to tell."""

    def _serve(self, fleet: Fleet) -> None:
        stopping = False
        while self._running or not stopping:
            arrivals = self._take(GATHER_SECONDS if fleet.gathering else 0 if fleet.busy else None)
            stopping |= None in arrivals
            try:
                self._advance(fleet, [submission for submission in arrivals if submission is not None])
            except Exception:
                self._recover(fleet)

    def _take(self, seconds: float | None) -> list[Submission | None]:
        """Empty the inbox, after waiting so long for its first entry."""
        try:
            submissions = [self._inbox.get(timeout=seconds)]
        except queue.Empty:
            return []
        while not self._inbox.empty():
            submissions.append(self._inbox.get())
        return submissions

    def _advance(self, fleet: Fleet, arrivals: list[Submission]) -> None:
        """Keep the device fed first: a pack is collected only when no other can be launched."""
        for submission in arrivals:
            assert submission.decision
            submission.started, self._running[submission.decision] = time.perf_counter(), submission
        for decision in [submission.decision for submission in arrivals if submission.decision]:
            try:
                fleet.named[self._running[decision].model].add(decision)
            except OmnijaxError as error:
                self._running.pop(decision).settle(error)
        if fleet.gathering:
            return
        for decision in [decision for decision, submission in self._running.items() if submission.response.cancelled()]:
            fleet.named[self._running.pop(decision).model].drop(decision)
        if (ended := fleet.advance()) is None:
            return
        self.counters = fleet.counters()
        for decision in ended:
            submission = self._running.pop(decision)
            try:
                submission.settle(decision.result())
            except Exception as error:
                submission.settle(error)

    def _recover(self, fleet: Fleet) -> None:
        """The runner blames single requests where it can, so this fault is its own. Raise if it does not pass."""
        logger.exception("the engine failed; testing it before going on")
        failed, self._running = self._running, {}
        for submission in failed.values():
            submission.settle(
                InferenceError("the engine failed while running this request; the server's log has the cause")
            )
        for decision, submission in failed.items():
            fleet.named[submission.model].drop(decision)
        for runner in fleet.runners:
            runner.warm_up(SELF_TEST_TOKENS)
