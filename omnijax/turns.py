"""Let threads share a runner. Whichever is waiting runs the next pack, and that pack serves them all."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from omnijax.decider import Decider
from omnijax.decision import Decision, Draft
from omnijax.engine.engine import Engine
from omnijax.errors import OmnijaxError, as_own_error
from omnijax.protocol.answers import Response

Outcome = Response | OmnijaxError
RECHECK_SECONDS = 0.1
"""Waiting threads look again this often, since a turn that is interrupted or exclusive wakes nobody."""


class Stepper(Protocol):
    decider: Decider
    engine: Engine

    def add(self, decision: Decision) -> None: ...

    def drop(self, decision: Decision) -> None: ...

    def step(self) -> list[Decision]: ...

    def reset(self) -> None: ...


@dataclass(eq=False)
class Ticket:
    outcome: Future[Outcome] = field(default_factory=Future)
    """Cancel it to have the work dropped."""
    draft: Draft | None = None
    decision: Decision | None = None
    entered: bool = False

    @property
    def waiting_tokens(self) -> int:
        """What a job shares with others is known only once it has entered the engine."""
        decision = self.decision
        if decision is None or (work := decision.work) is None:
            return 0
        return work[1].unfinished_tokens if self.entered else work[1].distinct_tokens

    def settle(self, outcome: Response | Exception) -> None:
        with suppress(InvalidStateError):  # Its caller has just left.
            self.outcome.set_result(as_own_error(outcome) if isinstance(outcome, Exception) else outcome)
        self.draft = self.decision = None


class Turns:
    """Callers prepare their own requests and run their own iterators. Only the runner is used under the lock."""

    def __init__(self, runner: Stepper) -> None:
        self._runner = runner
        self._arrivals: deque[Ticket] = deque()
        self._tickets: dict[Ticket, None] = {}
        self._lock = threading.Lock()
        self._unsettled = False
        """An interrupt may fall between any two lines, so after one the runner's books are not trusted."""
        self._turn_ended, self._turns = threading.Condition(), 0

    def submit(self, body: object) -> Ticket:
        """Prepare a request, and leave it for the next turn. Any fault in that is the ticket's outcome."""
        ticket, decider = Ticket(), self._runner.decider
        try:
            ticket.draft = decider.draft(decider.parse(body))
            ticket.decision = decider.start(ticket.draft)
        except Exception as error:
            ticket.settle(error)
        else:
            self._arrivals.append(ticket)
        return ticket

    def see_through(self, ticket: Ticket) -> None:
        try:
            while not ticket.outcome.done():
                self._advance()
        except Exception as error:
            ticket.settle(error)

    def stream(self, bodies: Iterable[object]) -> Generator[Outcome]:
        """Yield each request's response or error, in order. It reads ahead only enough to fill the packs."""
        window: deque[Ticket] = deque()
        source, budget = iter(bodies), self._runner.engine.buckets.budget
        ending: Exception | None = None
        try:
            while window or not ending:
                ahead = sum(ticket.waiting_tokens for ticket in window)
                while not ending and ahead < 2 * budget and len(window) < budget:
                    try:
                        body = next(source)
                    except Exception as error:  # At the end or at a fault, the requests before still get their answers.
                        ending = error
                    else:
                        window.append(self.submit(body))
                        self._try_turn(lambda: None)
                        ahead += window[-1].waiting_tokens
                if window and not window[0].outcome.done():
                    self._advance()
                while window and window[0].outcome.done():
                    yield window.popleft().outcome.result()
        finally:
            # The garbage collector may come here in the middle of a turn, and that turn then does the dropping.
            for ticket in window:
                ticket.outcome.cancel()
            if window:
                self._try_turn(self._sweep)
        if not isinstance(ending, StopIteration):
            raise ending

    def exclusively(self, work: Callable[[], None]) -> None:
        """Wait for the runner, and keep other threads from it during `work`, which must not ask the model."""
        with self._lock:
            self._begin_turn()
            try:
                self._sweep()
                work()
            except OmnijaxError:
                self._unsettled = False
                raise
            self._unsettled = False

    def _advance(self) -> None:
        """Run a pack, or wait while another thread does."""
        turns = self._turns
        if not self._try_turn(self._step):
            with self._turn_ended:
                self._turn_ended.wait_for(lambda: self._turns != turns, RECHECK_SECONDS)

    def _try_turn(self, work: Callable[[], None]) -> bool:
        # No interrupt can part a `with` from its lock, as one could part `acquire` from `release`.
        if self._lock.locked():
            return False
        with self._lock:
            self._begin_turn()
            work()
            self._unsettled = False
        with self._turn_ended:
            self._turns += 1
            self._turn_ended.notify_all()
        return True

    def _begin_turn(self) -> None:
        if self._unsettled:
            self._start_again()
        self._unsettled = True
        while self._arrivals:
            self._tickets[ticket := self._arrivals[0]] = None
            if (decision := ticket.decision) and not ticket.entered:
                self._runner.add(decision)
                ticket.entered = True
            self._arrivals.popleft()

    def _step(self) -> None:
        self._sweep()
        self._runner.step()
        self._sweep()

    def _sweep(self) -> None:
        for ticket in list(self._tickets):
            if (decision := ticket.decision) and decision.outcome is not None:
                ticket.settle(decision.outcome)
            elif not ticket.outcome.done():
                continue
            elif decision:
                self._runner.drop(decision)
            del self._tickets[ticket]

    def _start_again(self) -> None:
        self._runner.reset()
        for ticket in self._tickets:
            if draft := ticket.draft:
                ticket.decision, ticket.entered = self._runner.decider.start(draft), False
                self._arrivals.append(ticket)
