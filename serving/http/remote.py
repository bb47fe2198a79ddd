"""Send requests to an engine that runs in a process of its own."""

import asyncio
import logging
import pickle
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from typing import TYPE_CHECKING, Any

from omnijax.errors import OmnijaxError
from omnijax.settings import Settings
from serving.http.catalogue import Catalogue
from serving.http.channel import Answered, Done, Loaded, Open, Order, RawRequest, Ready, Report, Unframer, frame
from serving.http.child import Child
from serving.http.options import ServerOptions
from serving.http.raw import looks_quick
from serving.http.scheduler import Dispatcher, Submission
from serving.http.spinning import Spinner

if TYPE_CHECKING:
    from omnijax.decision import Decision

logger = logging.getLogger(__name__)

SMALL_JOB_ROWS = 32
SMALL_JOB_READS = 4
"""The response to a job within both sizes is made on the event loop, and any other on a thread."""


class RemoteScheduler(Dispatcher, asyncio.Protocol):
    """Quick requests may cross as they are. Others are prepared and answered here, and only their jobs cross."""

    def __init__(self, settings: Settings, options: ServerOptions, child: Child | None = None) -> None:
        super().__init__()
        self._opening = Open(settings, replace(options, api_keys=()))
        self._unframer, self._numbers = Unframer(), count()
        self._open: dict[int, Submission] = {}
        self._child, self._spinner = child, Spinner(wanted=options.spin)
        self._engine_s_turn = cycle([True, False])
        """Under load, the processes take small requests in turns. Either alone would keep the GPU waiting."""

    @property
    def alive(self) -> bool:
        return not self.started.done()

    def start(self) -> None:
        """Call it on the event loop."""
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._child = self._child or Child()
        self.engine_pid, ours = self._child.pid, self._child.connection
        self._loaded: Future[bytes] = Future()
        self._warm: Future[None] = Future()
        self._connecting = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=ours))
        threading.Thread(target=self._follow_start, name="omnijax-start", daemon=True).start()

    def stop(self) -> None:
        """By now every request has been answered, or has lost its client."""
        self.status = "stopped" if self.status != "dead" else "dead"
        if self._child:
            self._child.end()

    def submit(self, submission: Submission, decision: "Decision") -> None:
        submission.decision, submission.submitted = decision, time.perf_counter()
        self.check_ready()
        self._order(submission)

    def submit_raw(self, submission: Submission, request: RawRequest, *, alone: bool) -> bool:
        # Exact mode keeps to one way, since a large head would run on the GPU there, and on the CPU here.
        if self._opening.settings.exact or not looks_quick(request.data, alone=alone):
            return False
        if not (alone or (self.catalogue.heads_run_on_host and next(self._engine_s_turn))):
            return False
        number = next(self._numbers)
        self._write_order(number, submission, frame(Order(number, request, alone=alone)))
        if alone:
            self._spinner.begin()
            self._spinner.keep_turning(self._loop)
        else:
            self._spinner.end()
        return True

    def stop_spinning(self) -> None:
        self._spinner.end()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        transport.writelines(frame(self._opening))

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            match message:
                case Report(done, counters):
                    self.counters = counters
                    for one in done:
                        self._finish(one)
                case Loaded(catalogue):
                    self.status = "warming"
                    self._loaded.set_result(catalogue)
                case Ready(None):
                    self._warm.set_result(None)
                case Ready(error):
                    self._fail_start(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status == "stopped":
            return
        if self.status == "ready":
            logger.error("the engine's process has ended: restart the server")
        self.status = "dead"
        self._fail_start(OmnijaxError("the engine's process ended while it loaded the model; the log may say why"))
        for submission in list(self._open.values()):
            submission.settle(self._unavailable())

    def _fail_start(self, error: BaseException) -> None:
        for stage in (self._loaded, self._warm):
            if not stage.done():
                stage.set_exception(error)

    def _follow_start(self) -> None:
        """Import and unpickle here while the engine loads and compiles there."""
        try:
            import jax

            # The GPU belongs to the engine's process, so heads run on the CPU.
            jax.config.update("jax_platforms", "cpu")
            import omnijax.decider  # noqa: F401

            catalogue: Catalogue = pickle.loads(self._loaded.result())
            for decider in catalogue.deciders.values():
                decider.rehearse()
            self._warm.result()
        except BaseException as error:
            self.status = "dead"
            self.started.set_exception(error)
        else:
            self._catalogue = catalogue
            self._loop.call_soon_threadsafe(self._become_ready)

    def _become_ready(self) -> None:
        if self.status == "warming":
            self.status = "ready"
            fields = {"model": ", ".join(self.catalogue.deciders), "engine_pid": self.engine_pid}
            logger.info("ready", extra={"fields": fields})
            self.started.set_result(None)
        elif self.status == "dead":
            self.started.set_exception(OmnijaxError("the engine's process ended as it became ready"))

    def _order(self, submission: Submission) -> None:
        assert submission.decision
        assert submission.decision.work
        number = next(self._numbers)
        order = Order(number, submission.decision.work[1], submission.model)
        self._on_loop(self._write_order, number, submission, frame(order))

    def _write_order(self, number: int, submission: Submission, pieces: list[bytes | memoryview]) -> None:
        if self.status != "ready":
            return submission.settle(self._unavailable())
        self._transport.writelines(pieces)
        self._open[number] = submission
        return submission.response.add_done_callback(partial(self._withdraw, number))

    def _withdraw(self, number: int, _: Future[Any]) -> None:
        """A job is still open when its response ends only if its caller has left, which is on the event loop."""
        if self._open.pop(number, None) and self.status == "ready":
            self._transport.writelines(frame(Order(number, None)))

    def _finish(self, done: Done | Answered) -> None:
        if (submission := self._open.pop(done.number, None)) is None:
            return
        submission.started = submission.started or done.started
        if isinstance(done, Answered):
            submission.submitted = done.submitted
            submission.settle(done.outcome)
            return
        assert submission.decision
        assert submission.decision.work
        job = submission.decision.work[1]
        if done.hidden is None or done.picks is None or done.scores is None:
            submission.settle(done.error or self._unavailable())
            return
        job.computed_tokens = done.computed_tokens
        job.hidden, job.picks, job.scores = done.hidden, done.picks, done.scores
        if len(job.tasks) <= SMALL_JOB_ROWS and len(job.hidden) <= SMALL_JOB_READS:
            self._end_round(submission, submission.decision)
        else:
            self._loop.run_in_executor(None, self._end_round, submission, submission.decision)

    def _end_round(self, submission: Submission, decision: "Decision") -> None:
        assert self._catalogue
        self._catalogue.deciders[submission.model].end_round(decision)
        if decision.outcome is None:
            self._order(submission)
        else:
            submission.settle(decision.outcome)

    def _on_loop(self, function: Any, *arguments: Any) -> None:
        if threading.get_ident() == self._loop_thread:
            function(*arguments)
        else:
            self._loop.call_soon_threadsafe(function, *arguments)
