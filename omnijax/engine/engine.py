"""The engine turns jobs into reads. Each pack takes whatever is waiting, and the next is planned while it runs."""

from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from omnijax.engine.cache.pool import Pool
from omnijax.engine.cache.prefixes import PrefixCache
from omnijax.engine.cache.results import ResultCache
from omnijax.engine.execution.compiling import at_once
from omnijax.engine.execution.executor import Executor
from omnijax.engine.execution.row_head import RowHead
from omnijax.engine.execution.weights import Decoders
from omnijax.engine.flights import Flight, explained, is_device_fault
from omnijax.engine.jobs import Job, Task
from omnijax.engine.planning.buckets import Buckets
from omnijax.engine.planning.planner import Plan, Planner
from omnijax.engine.rows import Row
from omnijax.engine.sizes import Sizes
from omnijax.engine.slow_work import Failure, SlowWork
from omnijax.engine.tuning import Tuning
from omnijax.errors import InferenceError, OmnijaxError
from omnijax.model.numerics import Numerics
from omnijax.model.vision import VisionTower

RESULT_SHARE = 8
"""One part in so many of the cache is for pictures' tokens and remembered rows."""
ROWS_AT_ONCE = 1024
"""Other jobs get a turn each time that so many rows of a large one have entered the tree."""
PINS_FILL_STORE = "the states that are held fill the store: release one, or raise cache_mb"


class Engine:
    """Only `job` may be called from several threads."""

    def __init__(
        self,
        decoders: Decoders,
        towers: Mapping[str | None, VisionTower],
        numerics: Numerics,
        tuning: Tuning,
        *,
        row_tokens: int,
        reuse: bool = True,
        cache_bytes: int = 0,
        row_head: RowHead | None = None,
    ) -> None:
        self.config, self.tuning = decoders.config, tuning
        self.buckets = Buckets.of(tuning, row_tokens=row_tokens, exact=numerics.exact)
        self.counts: Counter[str] = Counter()
        result_bytes = cache_bytes // RESULT_SHARE
        self._new_pool = partial(
            Pool,
            self.config,
            numerics.activation_dtype,
            cache_bytes=cache_bytes - result_bytes,
            row_pages=self.buckets.listed_pages,
            devices=numerics.devices,
            keeps_hidden=row_head is not None,
        )
        self._results = ResultCache(result_bytes if reuse else 0)
        self._reuse = reuse
        self.share = reuse
        """Switch it off to measure packing alone: rows still run side by side, but each one whole."""
        self._jobs: dict[Job, None] = {}
        self._flights: deque[Flight] = deque()
        self._launches = 0
        self._packed_last = False
        """Slow work never takes two steps in a row while a pack could run."""
        pool = self._new_pool()
        self.use(Executor(decoders, towers, numerics, tuning, pages=pool.pages, slots=pool.slots, row_head=row_head))

    def use(self, executor: Executor) -> None:
        """The executor's store must be at least as large as this engine's pool."""
        self.executor, self.sizes = executor, Sizes(self.buckets, executor)
        self._start_afresh()

    def reset(self) -> None:
        """Drop every job and the store, without trusting any of the books."""
        self._jobs.clear()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._cache = PrefixCache(self._new_pool(), exact=self.buckets.exact)
        self._planner = Planner(self.config, self.buckets, self._cache, reuse=self._reuse)
        self._slow = SlowWork(self.sizes, self._planner, self._cache, self._results, self.counts)
        self._flights.clear()

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._flights)

    @property
    def gathering(self) -> bool:
        """More jobs are worth waiting for while several are running and the next pack is still small."""
        if not 0 < len(self._flights) < self.tuning.packs_in_flight:
            return False
        flight = self._flights[-1]
        if len(flight.tokens) < 2 or not flight.running:
            return False
        return 2 * sum(job.remaining_tokens for job in self._jobs if job.waiting) < flight.tokens.total()

    @property
    def waiting(self) -> bool:
        """Say whether there is nothing to launch or to collect until the device has ended a pack."""
        launched = all(job.launched and not (job.waiting or job.entering) for job in self._jobs)
        return launched and bool(self._flights) and self._flights[0].running

    @property
    def cache_bytes(self) -> int:
        return self._cache.pool.used_bytes + self._results.used_bytes

    def job(self, rows: Sequence[Row], tenant: str = "") -> Job:
        return Job(rows, tenant=tenant, width=self.config.width, cut_step=self.buckets.cut_step)

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        job.entering, job.waiting = [*reversed(job.waiting)], {}
        with self._afresh_if_interrupted():
            self._enter_some(job)

    def _enter_some(self, job: Job) -> None:
        forest = self._cache.forest
        for _ in range(min(len(job.entering), ROWS_AT_ONCE)):
            if self._results.recall(task := job.entering.pop()):
                continue
            job.waiting[task] = None
            if self.share:
                forest.insert((job.tenant, task.row.adapter), task, task.row.keep_at)
                if len(job.waiting) == 1:
                    self._cache.compact(task)
                job.cached_tokens = max(job.cached_tokens, forest.path(task)[0].start)
            else:
                forest.insert(task, task)
        if not job.entering:
            self.counts.update(cache_hits=job.cached_tokens > 0, cached_tokens=job.cached_tokens)
            if self._cache.pins and not all(map(self._cache.fits_beside_pins, job.waiting)):
                self._end(job, InferenceError(PINS_FILL_STORE))

    def pin(self, owner: object, job: Job) -> None:
        """Keep the one row of `job`, just added and hinted at its end, until `owner` is unpinned or gone."""
        if job.error:
            raise job.error
        (task,) = job.waiting
        if not self._cache.pin(owner, task):
            raise InferenceError(PINS_FILL_STORE)
        if self.has_pinned(owner):
            self._retire([task])

    def has_pinned(self, owner: object) -> bool:
        """A pin is lost with the store, when a pass fails, or is interrupted."""
        return owner in self._cache.pins and self._cache.pins[owner].prefix is not None

    def unpin(self, owner: object) -> None:
        self._cache.pins.pop(owner, None)
        self.trim()

    def drop(self, job: Job) -> None:
        """A pack in flight runs on, but no further one takes any of `job`."""
        if job in self._jobs:
            self._end(job, job.error)
            del self._jobs[job]

    def launch(self) -> bool:
        """Plan a pack and start it, if any job waits and there is room in flight. Say whether it did.

        In place of that it may take a step of slow work, so call it for as long as the engine is busy.
        """
        with self._afresh_if_interrupted():
            if not self._flights:
                self._forget_lost_store()
            if entering := [job for job in self._jobs if job.entering]:
                self._enter_some(min(entering, key=lambda job: len(job.entering)))
            self._planner.buckets = self.sizes.usable
            held_up = self._slow.held_up(self._jobs)
            waiting = [job for job in self._jobs if job.waiting and not job.entering and job not in held_up]
            wants_pack = bool(waiting) and not (self._packed_last and self._slow.due)
            if wants_pack and not self._flights:
                self._slow.start_lone_picture(waiting)
            if wants_pack and self._has_room(waiting) and (plan := self._planner.plan(waiting)):
                self._launch(plan)
                self._compile_for(waiting)
                return True
            if held_up and not self._flights and (waiting or not entering):
                self._take_slow_step()
        return False

    def collect(self) -> list[Job]:
        """Give the jobs that have ended, after waiting for the oldest pack if none has yet.

        Add their next rounds, if any, and then call `trim`.
        """
        if self._flights and not any(job.ended for job in self._jobs):
            with self._afresh_if_interrupted():
                self._land(self._flights[0])
        ended = [job for job in self._jobs if job.ended]
        for job in ended:
            del self._jobs[job]
        return ended

    def step(self) -> list[Job]:
        """Launch what there is room for, and collect."""
        while not any(job.ended for job in self._jobs) and self.launch():
            pass
        return self.collect()

    def trim(self) -> None:
        """Bring the cache back within its size."""
        self._cache.trim()

    def forget(self) -> None:
        """Empty the cache."""
        self._cache.clear()
        self._results.clear()

    @contextmanager
    def _afresh_if_interrupted(self) -> Generator[None]:
        """After Ctrl-C in a notebook, say, the books may be half written."""
        try:
            yield
        except GeneratorExit:  # An interrupt has left this suspended, and other jobs may have come since.
            raise
        except BaseException:
            self._start_afresh()
            for job in self._jobs:
                job.waiting.clear()
                job.launched.clear()
                job.entering.clear()
                job.error = InferenceError("the engine was interrupted")
            raise

    def _has_room(self, waiting: Sequence[Job]) -> bool:
        """A job that is suspected of a fault overlaps with nothing, so that it takes no other pack down with it."""
        if not self._flights:
            return True
        last = self._flights[-1]
        # A warm-up on another thread can lose the store too, and no waiting job is to blame for that.
        broken = isinstance(last.outcome, Exception) or self.executor.lost_store
        suspect = broken or any(job.alone for job in (*last.tokens, *waiting))
        return len(self._flights) < self.tuning.packs_in_flight and not suspect

    def _compile_for(self, jobs: Sequence[Job]) -> None:
        """If the jobs would have filled a bucket that warming left out, start compiling that."""
        if self.sizes.missing:
            tokens = self._flights[-1].tokens.total() + sum(job.remaining_tokens for job in jobs if job.waiting)
            bucket = self.buckets.fitting(min(tokens, self.buckets.budget))
            if bucket > self.sizes.warmed and bucket in self.sizes.missing:
                self.sizes.compile_later(bucket)

    def _take_slow_step(self) -> None:
        self._packed_last = False
        match self._slow.step():
            case Flight() as flight:
                self._take_off(flight)
            case Failure(jobs, fault):
                for job in jobs:
                    self._end(job, explained(fault))

    def _launch(self, plan: Plan) -> None:
        flight, self._packed_last = Flight(plan), True
        try:
            flight.outcome = self.executor.launch(plan.adapter, plan.layout, at_once(self._slow.features(flight)))
        except Exception as error:
            if not is_device_fault(error):
                raise
            flight.outcome = error
        flight.book()
        self._take_off(flight)

    def _take_off(self, flight: Flight) -> None:
        self._launches += 1
        flight.number, reservation = self._launches, flight.plan.reservation
        self._flights.append(flight)
        self._cache.offer(reservation, flight.number)
        self._cache.drop_spent([step for source in reservation.sources for step in source.upwards()])

    def _land(self, flight: Flight) -> None:
        if isinstance(flight.outcome, Exception):
            return self._fail(flight.outcome)
        try:
            numbers = flight.outcome.fetch()
        except Exception as error:
            if not is_device_fault(error):
                raise
            if not isinstance(error, InferenceError):
                self.executor.discard_store()
            return self._fail(error)
        self._flights.popleft()
        layout, tokens = flight.plan.layout, flight.tokens.total()
        layout.wants.deliver(numbers)
        self.counts.update(packs=1, computed_tokens=tokens, padding_tokens=len(layout.pack.tokens) - tokens)
        self._cache.confirm(flight.number)
        for key, features in flight.pictures.items():
            self._results.keep(key, features)
        done = [task for task in flight.finishes if task in task.job.launched and not self._slow.serves(task)]
        for task in done:
            self._results.remember(task)
        return self._retire(done)

    def _fail(self, error: Exception) -> None:
        """Drop the oldest pack and those behind it. Unless one job is to blame, each of theirs runs again alone."""
        flights, self._flights = self._flights, deque()
        self._cache.withdraw()
        self._forget_lost_store()
        for flight in flights:
            flight.rewind(self._cache.forest)
        if len(flights[0].tokens) == 1:
            (job,) = flights[0].tokens
            self._end(job, explained(error))

    def _forget_lost_store(self) -> None:
        if self.executor.lost_store:
            self._slow.abandon()
            self._cache.pins.clear()
            self._cache.clear()
            self.executor.lost_store = False

    def _end(self, job: Job, error: OmnijaxError | None) -> None:
        self._slow.abandon(job)
        job.error, job.entering = error, []
        self._retire([*job.waiting, *job.launched])

    def _retire(self, tasks: Sequence[Task]) -> None:
        stored = {}
        for task in tasks:
            del (task.job.launched if task in task.job.launched else task.job.waiting)[task]
            stored.update(dict.fromkeys(self._cache.forest.remove(task)))
        self._cache.drop_spent(stored)
