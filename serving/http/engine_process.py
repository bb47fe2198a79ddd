"""This process owns the model, so that the engine shares its GIL with neither HTTP nor other requests' tokenising.

It takes jobs from the socket whose descriptor is its argument, and ends as soon as its standard input closes.
"""

import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from omnijax.decision import Decision
from omnijax.engine.jobs import Job
from omnijax.errors import OmnijaxError
from serving.http.bodies import decode_body
from serving.http.catalogue import Catalogue
from serving.http.channel import (
    Answered,
    DeclinedError,
    Done,
    Loaded,
    Open,
    Order,
    RawRequest,
    Ready,
    Report,
    Unframer,
    frame,
)
from serving.http.fleet import Fleet
from serving.http.interpreter import tune_interpreter
from serving.http.logs import log_to_stderr
from serving.http.raw import is_quick
from serving.http.scheduler import Scheduler, Submission
from serving.http.spinning import Spinner

READ_BYTES = 2**20
IDLE_REPORT_SECONDS = 1
"""Programs compile in the background too, so the counters are sent this often even when no job comes."""


class SocketScheduler(Scheduler):
    """A scheduler whose inbox is the socket. It answers a job with its reads, and a raw request with its response."""

    WARM = "warm"

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._unframer, self._space = connection, Unframer(), memoryview(bytearray(READ_BYTES))
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._open: dict[int, Submission] = {}
        self._done: deque[Done | Answered] = deque()
        (opening,) = self._receive(None)
        assert isinstance(opening, Open)
        super().__init__(partial(Fleet.open, opening.settings, opening.options.added_models), opening.options)
        self._spinner = Spinner(wanted=opening.options.spin)
        self.started.add_done_callback(self._announce_start)

    def _announce_models(self, catalogue: Catalogue) -> None:
        self._send(Loaded(pickle.dumps(catalogue, pickle.HIGHEST_PROTOCOL)))

    def _announce_start(self, started: Future[None]) -> None:
        tune_interpreter()
        self._send(Report([], self.counters))
        self._send(Ready(_portable(started.exception())))

    def _take(self, seconds: float | None) -> list[Submission | None]:
        self._report()
        if fleet := self._fleet:
            self._spinner.spin_while(lambda: fleet.waiting and not self._readable.poll(0))
        orders = self._receive(IDLE_REPORT_SECONDS if seconds is None else seconds)
        if seconds is None and not orders and self._fleet:
            self._send(Report([], self._fleet.counters()))
        submissions: list[Submission | None] = [*filter(None, map(self._accept, orders))]
        self._report()
        return submissions

    def _report(self) -> None:
        if self._done:
            done, self._done = list(self._done), deque()
            self._send(Report(done, self.counters))

    def _accept(self, order: Order) -> Submission | None:
        if order.job is None:
            if withdrawn := self._open.get(order.number):
                withdrawn.response.cancel()
            return None
        if self._open:
            self._spinner.end()
        else:
            self._spinner.begin()
        if isinstance(order.job, RawRequest):
            return self._prepare(order.number, order.job, alone=order.alone)
        submission = self._open[order.number] = Submission(Decision.of_job(order.job), order.model)
        submission.response.add_done_callback(partial(self._note_end, order.number, order.job))
        return submission

    def _prepare(self, number: int, request: RawRequest, *, alone: bool) -> Submission | None:
        try:
            catalogue = self.catalogue
            decider, parsed = catalogue.parse(
                *decode_body(request.data, request.content_type, catalogue.default.limits)
            )
            if not is_quick(len(request.data), parsed, alone=alone):
                raise DeclinedError
            decision = decider.start(decider.draft(parsed), request.tenant)
        except Exception:
            self._done.append(Answered(number, None, None, DeclinedError()))
            return None
        submission = self._open[number] = Submission(decision, decider.name, submitted=time.perf_counter())
        submission.response.add_done_callback(partial(self._note_answer, number))
        return submission

    def _note_answer(self, number: int, response: Future[Any]) -> None:
        submission = self._open.pop(number)
        if not response.cancelled():
            outcome = _portable(response.exception()) or response.result()
            self._done.append(Answered(number, submission.submitted, submission.started, outcome))

    def _note_end(self, number: int, job: Job, response: Future[Any]) -> None:
        started = self._open.pop(number).started
        if response.cancelled():
            return
        if error := response.exception():
            self._done.append(Done(number, started, _portable(error)))
        else:
            self._done.append(Done(number, started, None, job.computed_tokens, job.hidden, job.picks, job.scores))

    def _receive(self, seconds: float | None) -> list[Any]:
        """Give all the messages that have come, after waiting so long for the first."""
        messages: list[Any] = []
        while self._readable.poll(0 if messages else None if seconds is None else 1000 * seconds):
            if not (count := self._connection.recv_into(self._space)):
                _leave()
            messages += self._unframer.feed(self._space[:count])
        return messages

    def _send(self, message: tuple) -> None:
        try:
            self._connection.sendall(b"".join(frame(message)))
        except ConnectionError:
            _leave()


def _portable(error: BaseException | None) -> BaseException | None:
    """Only our own errors are sure to survive pickling. Any other becomes its traceback."""
    if error is None or isinstance(error, OmnijaxError):
        return error
    return RuntimeError("".join(["in the engine's process:\n", *traceback.format_exception(error)]))


def _leave() -> NoReturn:
    # Unwinding Python while XLA loads, compiles or runs would crash.
    os._exit(0)


def main() -> None:
    # The server drains first, and only then lets this process go.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=lambda: (os.read(sys.stdin.fileno(), 1), _leave()), daemon=True).start()
    log_to_stderr()
    SocketScheduler(socket.socket(fileno=int(sys.argv[1])))._main()
    os._exit(1)


if __name__ == "__main__":
    main()
