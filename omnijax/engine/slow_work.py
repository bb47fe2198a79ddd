"""Find the jobs that need a large picture, a long bidirectional span or a new program, and run those as errands."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from omnijax.engine.cache.prefixes import PrefixCache
from omnijax.engine.cache.results import Features, ResultCache
from omnijax.engine.cache.tree import Node
from omnijax.engine.errands import Errands, Need
from omnijax.engine.execution.compiling import Steps, awaited
from omnijax.engine.execution.row_head import HeadSize
from omnijax.engine.flights import Flight, is_device_fault
from omnijax.engine.jobs import Job, Task
from omnijax.engine.planning.planner import Planner
from omnijax.engine.sizes import Sizes


class Failure(NamedTuple):
    jobs: list[Job]
    fault: Exception


class LongPass(NamedTuple):
    span: Node
    flight: Flight
    tasks: set[Task]
    """None of these may end before the pass does, even if other packs give it all the rest."""


class SlowWork:
    def __init__(
        self, sizes: Sizes, planner: Planner, cache: PrefixCache, results: ResultCache, counts: Counter[str]
    ) -> None:
        self._executor, self._sizes, self._planner = sizes.executor, sizes, planner
        self._cache, self._results, self._counts = cache, results, counts
        self._errands = Errands()
        self._passes: dict[Job, LongPass] = {}
        """The long pass of each of these jobs has its room in the store, and has not yet ended."""
        self._pass_ends: Future[None] = Future()

    @property
    def due(self) -> bool:
        return self._errands.due

    def held_up(self, jobs: Collection[Job]) -> Collection[Job]:
        """Give those of the jobs that no pack may take now, and set their errands going."""
        may_be_slow = (job for job in jobs if job.pictures or job.has_spans or job.scores.size)
        needs = {job: need for job in may_be_slow if (need := self._need(job))}
        self._errands.assign(needs)
        return needs

    def serves(self, task: Task) -> bool:
        return any(task in one.tasks for one in self._passes.values())

    def step(self) -> Flight | Failure | None:
        """No pack may be in flight. A flight that this gives is a long pass, which is now to be collected."""
        if not (ended := self._errands.step()):
            return None
        key, errand = ended
        if isinstance(errand.result, Exception):
            return Failure(errand.jobs, errand.result)
        if isinstance(errand.result, Flight | None):
            return errand.result
        self._counts.update(pictures=1)
        for job in errand.jobs:
            job.features[key] = errand.result
        return None

    def abandon(self, job: Job | None = None) -> None:
        """Give up the long pass of `job`, or all of them. Whoever still needs one starts it again."""
        for owner in [owner for owner in self._passes if job in (owner, None)]:
            flight = self._end_pass(owner)
            self._cache.cancel(flight.plan.reservation)
            flight.rewind(self._cache.forest)

    def start_lone_picture(self, jobs: Sequence[Job]) -> None:
        """If there is one job with one new picture, have the tower run while its pack is planned."""
        if len(jobs) != 1 or len((job := jobs[0]).pictures) != 1:
            return
        ((key, (task, _, picture)),) = job.pictures.items()
        try:
            if self._lacks(job, key):
                job.features[key] = self._executor.encoders[task.row.adapter](picture)
                self._counts.update(pictures=1)
        except Exception as error:  # The pack's launch will try again, and knows whom to blame.
            if not is_device_fault(error):
                raise

    def features(self, flight: Flight) -> Steps[list[Features]]:
        """Give the tokens of a pack's pictures. A job keeps its own until it ends, however small the cache is."""
        parts = flight.plan.layout.pictures
        keys = [part.task.job.picture_key(flight.plan.adapter, part.picture) for part in parts]
        for part, key in zip(parts, keys, strict=True):
            if self._find_features(part.task.job, key):
                flight.pictures[key] = part.task.job.features[key]
        new = {key: part.picture for part, key in zip(parts, keys, strict=True) if key not in flight.pictures}
        encoded = self._executor.encoders[flight.plan.adapter].each([*new.values()]) if new else ()
        for key, features in zip(new, encoded, strict=True):
            self._counts.update(pictures=1)
            flight.pictures[key] = features
            yield None
        return [
            part.task.job.features.setdefault(key, flight.pictures[key]) for part, key in zip(parts, keys, strict=True)
        ]

    def _find_features(self, job: Job, key: Hashable) -> bool:
        if key not in job.features and (features := self._results.features(key)) is not None:
            job.features[key] = features
        return key in job.features

    def _need(self, job: Job) -> Need | None:
        if own := self._passes.get(job):
            return Need(own.span, partial(self._long_pass, job, own.span))
        if not job.waiting or job.entering:
            return None
        if job.scores.size and (need := self._head_need(job)):
            return need
        for key, (task, _, picture) in job.pictures.items():
            encoder = self._executor.encoders[task.row.adapter]
            if encoder.is_slow(picture) and self._lacks(job, key):
                return Need(key, partial(encoder.in_steps, picture))
        return self._span_need(job, self._cache.forest.path(next(iter(job.waiting)))[0]) if job.has_spans else None

    def _lacks(self, job: Job, key: Hashable) -> bool:
        """Say whether the job needs this picture's tokens, and neither it nor the cache has them."""
        task, end, _ = job.pictures[key]
        wanted = task in job.waiting and self._cache.forest.path(task)[0].start < end
        return wanted and not self._find_features(job, key)

    def _head_need(self, job: Job) -> Need | None:
        assert self._executor.scorer
        sizes = {HeadSize.of(task.row) for task in job.waiting if task.row.scored}
        size = min(sizes - self._executor.scorer.compiled, default=None)
        return Need(size, lambda: awaited(self._sizes.compile_later(size))) if size else None

    def _span_need(self, job: Job, node: Node) -> Need | None:
        """A span cannot be cut to fit the buckets that are at hand."""
        buckets = self._sizes.buckets
        size = buckets.room_for(len(node))
        if not node.bidirectional or size <= self._sizes.usable.budget:
            return None
        if size > buckets.budget:
            return Need(node, partial(self._long_pass, job, node))
        return Need(size, lambda: awaited(self._sizes.compile_later(buckets.fitting(size))))

    def _long_pass(self, job: Job, span: Node) -> Steps[Flight | None]:
        """It ends with nothing if things have changed under it, and the next look at the jobs then starts afresh."""
        if not (need := self._need(job)) or need.key is not span:
            return None
        if not (plan := self._planner.plan([job])):
            yield self._pass_ends
            return None
        flight, chosen = Flight(plan), plan.layout.chosen
        tasks = {*chosen.values(), *(task for node in chosen for task in node.wanted_by)}
        own = self._passes[job] = LongPass(span, flight, tasks)
        flight.book()
        self._cache.underway.append(plan.reservation)
        steps = self._run(flight)
        try:
            with suppress(StopIteration):
                while self._passes.get(job) is own:
                    yield next(steps)
                return None
        except Exception as error:
            if not is_device_fault(error):
                raise
            flight.outcome = error
        flight.finishes = [task for task in tasks if task in task.job.launched]
        return self._end_pass(job)

    def _run(self, flight: Flight) -> Steps[None]:
        features = yield from self.features(flight)
        flight.outcome = yield from self._executor.launch_in_steps(flight.plan.adapter, flight.plan.layout, features)

    def _end_pass(self, job: Job) -> Flight:
        flight = self._passes.pop(job).flight
        self._cache.underway.remove(flight.plan.reservation)
        self._pass_ends.set_result(None)
        self._pass_ends = Future()
        return flight
